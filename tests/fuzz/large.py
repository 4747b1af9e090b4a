"""Inputs that grow in one way. Each gives its text for a size, the usual size, and its command."""

import re
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import NamedTuple

from fuzz.oversized import SCALAR, SUM, entry, function

import collsim

DUMP = Path(__file__).parents[2] / "configs/programs/gpt_fsdp_tp.hlo"
X = "x0 = f32[8] parameter(0)"


class Large(NamedTuple):
    text_of: Callable[[int], str]
    usual: int
    words: tuple[str, ...] = ("check", "{}")
    status: int = 0


def repeated_dump(copies):
    """One module that calls renamed copies of a real training step, of 0.3 MB each."""
    text = DUMP.read_text()
    start = text.index("\n%") + 1
    name, signature = re.search(r"(?m)^ENTRY %(\S+) (.*) \{$", text).groups()
    arguments, result = signature.split(" -> ")
    shapes = re.findall(r": (\w+\[[\d,]*\])", arguments)
    body = text[start:].replace("ENTRY ", "")
    operands = ", ".join(f"p{n}" for n in range(len(shapes)))
    return "".join([text[:start], *(body.replace("%", f"%c{n}.") for n in range(copies))]) + entry(
        *(f"p{n} = {shape} parameter({n})" for n, shape in enumerate(shapes)),
        *(f"s{n} = {result} call({operands}), to_apply=%c{n}.{name}" for n in range(copies)),
    )


@cache
def _exported():
    return collsim.load(DUMP).text("stablehlo")


def repeated_export(copies):
    first, *middle, last = _exported().strip().split("\n")
    body = "\n".join(middle)
    copied = (re.sub(r"@(?=\w+\()", f"@c{n}_", body) for n in range(1, copies))
    return "\n".join([first, body, *copied, last])


def listed(pattern, count, separator=", "):
    return separator.join(pattern.format(n=n, next=n + 1) for n in range(count))


def lines(pattern, count):
    return listed(pattern, count, "\n")


def chain(pattern):
    return lambda count: SUM + entry(X, lines(pattern, count))


def many_parameters(count):
    return entry(
        lines("p{n} = f32[8] parameter({n})\nn{n} = f32[8] negate(p{n})", count),
        f"t = ({listed('f32[8]', count)}) tuple({listed('n{n}', count)})",
    )


def wide_tuple(count):
    return entry(
        f"t = ({listed('f32[8]', count)}) parameter(0)",
        lines("e{n} = f32[8] get-tuple-element(t), index={n}", count),
        f"c = f32[{8 * count}] concatenate({listed('e{n}', count)}), dimensions={{0}}",
    )


def packed(count):
    """Many arrays are joined and cut apart again, as gradients are for one all-reduce."""
    cuts = (f"s{n} = f32[8] slice(c), slice={{[{8 * n}:{8 * n + 8}]}}" for n in range(count))
    return entry(
        lines("p{n} = f32[8] parameter({n})", count),
        f"c = f32[{8 * count}] concatenate({listed('p{n}', count)}), dimensions={{0}}",
        *cuts,
        f"t = ({listed('f32[8]', count)}) tuple({listed('s{n}', count)})",
    )


def on_devices(count):
    line = "y = f32[8] all-reduce(x0), to_apply=sum"
    return f"HloModule m, replica_count={count}\n" + SUM + entry(X, line)


def wide_mlir_tuple(count):
    element = "%e{n} = mhlo.get_tuple_element %x[{n}] : (!t) -> " + SCALAR
    return f"!t = tuple<{listed(SCALAR, count)}>\n" + function(lines(element, count), argument="!t")


def refused(start, piece, end=""):
    """A long run of what a pattern might try again from every position."""
    return Large(lambda count: start + piece * count + end, 30_000, status=2)


def measurements(start, piece):
    return refused(start, piece)._replace(words=("calibrate", "{}", "--system", "h100"))


RUN = ("run", "{}", "--engine", "reference")
PREDICT = ("predict", "{}", "--system", "h100")
PARTITION = ("check", "{}", "--mesh=a=2", "--sharding=0=a")
ADDS = chain("x{next} = f32[8] add(x{n}, x0)")
REDUCTIONS = chain("x{next} = f32[8] all-reduce(x{n}), to_apply=sum, replica_groups={{{{0,1}}}}")
RESHAPES = chain("y{n} = f32[2,4] reshape(x{n})\nx{next} = f32[8] reshape(y{n})")
HLO = "ENTRY e { x = f32[] parameter(0)"
MLIR = "func.func @main() { %0 = mhlo.constant "

LARGE = {
    "dump.hlo": Large(repeated_dump, 10),
    "dump.mlir": Large(repeated_export, 5),
    "one_line.hlo": Large(lambda count: ADDS(count).replace("\n", " "), 10_000),
    "constant.hlo": Large(
        lambda n: entry(f"c = s32[{n}] constant({{{listed('{n}', n)}}})"), 300_000
    ),
    "constant.mlir": Large(
        lambda n: function(f"%0 = mhlo.constant dense<[{listed('{n}.0', n)}]> : tensor<{n}xf32>"),
        300_000,
    ),
    "parameters.hlo": Large(many_parameters, 1000, RUN),
    "parameters_predicted.hlo": Large(many_parameters, 1000, PREDICT),
    "tuple.hlo": Large(wide_tuple, 2000, RUN),
    "tuple_partitioned.hlo": Large(wide_tuple, 2000, PARTITION),
    "packed.hlo": Large(packed, 2000, RUN),
    "devices.hlo": Large(on_devices, 100_000, RUN),
    "devices_predicted.hlo": Large(on_devices, 100_000, PREDICT),
    "devices_on_torus.hlo": Large(on_devices, 100_000, (*PREDICT[:-1], "tpu-v5p")),
    "devices_partitioned.hlo": Large(
        lambda n: entry(f"x = f32[{n}] parameter(0), sharding={{devices=[{n}]<=[{n}]}}"),
        100_000,
        RUN,
    ),
    "tuple.mlir": Large(wide_mlir_tuple, 2000),
    "chain.hlo": Large(ADDS, 2000, RUN),
    "chain_predicted.hlo": Large(ADDS, 2000, PREDICT),
    "chain_partitioned.hlo": Large(ADDS, 2000, PARTITION),
    "reshapes.hlo": Large(RESHAPES, 1000, RUN),
    "collectives.hlo": Large(REDUCTIONS, 1000, RUN),
    "collectives_predicted.hlo": Large(REDUCTIONS, 1000, PREDICT),
    "modules.mlir": Large(lambda count: "// -----\n".join([function()] * count), 1000),
    "links.yaml": Large(
        lambda count: f"base: a100\ntopology: graph\nlinks: [{listed('[{n}, hub]', count + 1)}]",
        1000,
        ("bench", "all-reduce", "--system", "{}", "--devices", "2", "--sizes", "1024"),
    ),
    "comments.hlo": refused(HLO, " /*"),
    "blank_lines.hlo": refused(HLO + "}", " \n", "?"),
    "word.hlo": refused("ENTRY e { x = f32[1] constant({", "a", " []})}"),
    "shapes.hlo": refused("ENTRY e { x = f32[1] constant({", "a[", "]})}"),
    "tuple_word.hlo": refused("ENTRY e { x = (", "a", ") parameter(0) }"),
    "sharding.hlo": refused(HLO + ', sharding={"', " ", '"}}'),
    "metadata.hlo": refused(HLO + ", metadata={", "a", "}\n y = f32[] none() }"),
    "quotes.mlir": refused(MLIR + "{a = #b.c<", '\\"'),
    "coordinates.mlir": refused(MLIR + "sparse<[", "] ", "> : tensor<1xf32>"),
    "resources.mlir": refused(MLIR + "dense_resource<a> : tensor<f32> {-#", "a"),
    "ranks.log": measurements("1 1 a 1\n", "# Rank 1 "),
    "digits.log": measurements("bytes,time_us\n1,", "1"),
    "words.log": measurements("0 0 a 1\n", "a_"),
}
