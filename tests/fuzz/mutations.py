"""Seeded damage to bytes, tokens, numbers and lines. Each takes (random, text, another text)."""

import re

LONGEST = 200_000
TOKEN = re.compile(r"[A-Za-z_][\w.\-]*|\d+|\S")
NUMBER = re.compile(r"(?<![A-Za-z_%.\d])\d+|(?<=x)\d+")
WORD = re.compile(r"[A-Za-z_][\w.\-]*")
ELEMENT = re.compile(r"(?<![A-Za-wyz_])(?:pred|bf16|u?[fsuic](?:64|32|16|8|1))\b")
LIST = re.compile(r"\[[^\[\]]*\]|\{[^{}]*\}|\([^()]*\)|<[^<>]*>")

_SPELLINGS = "0 0 1 1 2 3 4 5 7 8 -1 -2 64 65 255 1000 65536 1048576 4000000 0.5 1e-320 1e308"
_SPELLINGS += " 1e999 nan inf -0 0x10 1_0 ? <=4 \u0663 \u00b2"
_EDGES = [n for bits in (31, 32, 56, 63, 64) for n in (2**bits, 2**bits - 1, -(2**bits))]
NUMBERS = [*_SPELLINGS.split(), *map(str, _EDGES), "9" * 18, "9" * 400, "9" * 5000]
ELEMENTS = "pred i1 s4 u8 ui8 s32 i32 u32 s64 i64 f8e5m2 f16 bf16 f32 f64 c64 index token"
ODD = [
    *"(){}[]<>,=:%\"'#!&*?-\n\t\0\x1b\ufeff\u2028",
    "/*",
    "//",
    "&a ",
    "*a",
    "<<: ",
    "\\x1b",
    "\\1B",
]


def _replaced(random, text, pattern, new):
    matches = list(pattern.finditer(text))
    if not matches:
        return text
    match = random.choice(matches)
    return text[: match.start()] + new(match[0]) + text[match.end() :]


def _any(random, pattern, text):
    return random.choice(pattern.findall(text) or [""])


def one_number(random, text, _):
    return _replaced(random, text, NUMBER, lambda _: random.choice(NUMBERS))


def nearby_number(random, text, _):
    return _replaced(random, text, NUMBER, lambda old: str(int(old[:9]) + random.choice((-1, 1))))


def every_number(random, text, _):
    """Changing all of its uses keeps a program consistent, so that it reaches later stages."""
    old, new = _any(random, NUMBER, text), random.choice(NUMBERS)
    return NUMBER.sub(lambda match: new if match[0] == old else match[0], text)


def every_element_type(random, text, _):
    old, new = _any(random, ELEMENT, text), random.choice(ELEMENTS.split())
    return ELEMENT.sub(lambda match: new if match[0] == old else match[0], text)


def word(random, text, other):
    return _replaced(random, text, WORD, lambda _: _any(random, WORD, random.choice((text, other))))


def token(random, text, _):
    def new(old):
        return random.choice(["", "", old * 2, random.choice(ODD), random.choice(ODD) + old])

    return _replaced(random, text, TOKEN, new)


def repeated(random, text, _):
    def again(old):  # which may itself have been repeated
        return old * min(random.choice((70, 1200, 20_000)), LONGEST // len(old) + 1)

    return _replaced(random, text, TOKEN, again)


def bracket(random, text, other):
    def new(old):
        items = old[1:-1].split(",")
        lists = [], items[1:], items * 2, items[::-1], [*items, items[0]], items * 70
        own = old[0] + ",".join(random.choice(lists)) + old[-1]
        return random.choice([own, own, own, _any(random, LIST, other), old[0] + old + old[-1]])

    return _replaced(random, text, LIST, new)


def line(random, text, other):
    lines = text.split("\n")
    taken = lines.pop(random.randrange(len(lines)))
    for new in random.choice([[], [taken], [taken] * 2, [taken, random.choice(other.split("\n"))]]):
        lines.insert(random.randint(0, len(lines)), new)
    return "\n".join(lines)


def splice(random, text, other):
    start, cut = random.randint(0, len(other)), random.randint(0, len(text))
    end = random.choice([cut, cut + random.randint(0, 40), len(text)])
    return text[:cut] + other[start : start + random.randint(0, 200)] + text[end:]


TEXT_MUTATIONS = {
    one_number: 4,
    nearby_number: 3,
    every_number: 4,
    every_element_type: 2,
    word: 3,
    token: 2,
    repeated: 1,
    bracket: 4,
    line: 2,
    splice: 1,
}


def mutated_bytes(random, data):
    data = bytearray(data)
    for _ in range(random.choice((1, 1, 2, 8))):
        at, length = random.randint(0, len(data)), random.choice((1, 1, 2, 4))
        new = random.choice([random.randbytes(length), b"\xff" * length, bytes(length)])
        data[at : at + length] = new if random.random() < 0.9 else b""
    return bytes(data)


def mutated_text(random, text, other):
    """Mostly one change, since several rarely leave anything that a reader accepts."""
    count = random.choice((1, 1, 1, 2, 2, 4))
    for mutation in random.choices(list(TEXT_MUTATIONS), list(TEXT_MUTATIONS.values()), k=count):
        text = mutation(random, text, other)[:LONGEST]
    return mutated_bytes(random, text.encode()) if random.random() < 0.05 else text.encode()
