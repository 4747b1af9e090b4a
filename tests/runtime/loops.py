"""Programs that are one loop, and a check of what they carry out of it."""

import numpy as np

import collsim

DEVICES = 4
PLUS = "plus {\n a = u32[] parameter(0)\n b = u32[] parameter(1)\n ROOT c = u32[] add(a, b)\n}"


def loop(name, types, lines, results, trips):
    """A condition and a body, in which the counter is `i` and the carried values are c0, c1, ..."""
    state = f"(s32[], {', '.join(types)})"
    head = f"state = {state} parameter(0)\n i = s32[] get-tuple-element(state), index=0\n"
    carried = [
        f"c{at} = {t} get-tuple-element(state), index={at + 1}" for at, t in enumerate(types)
    ]
    ends = ["one = s32[] constant(1)", "next = s32[] add(i, one)"]
    body = "\n".join(
        [*carried, *ends, *lines, f"ROOT out = {state} tuple(next, {', '.join(results)})"]
    )
    test = f"n = s32[] constant({trips})\n ROOT go = pred[] compare(i, n), direction=LT"
    return f"{name}_more {{\n{head}{test}\n}}\n{name} {{\n{head}{body}\n}}\n"


def module(computations, name, types, starts, devices=DEVICES):
    """It runs the loop `name` on `starts`, which are its parameters p0, p1, ... or `zeros`."""
    state, count = f"(s32[], {', '.join(types)})", len(types)
    lines = [f"p{at} = {type_} parameter({at})" for at, type_ in enumerate(types)]
    return collsim.parse(
        f"HloModule m, replica_count={devices}\n{PLUS}\n{computations}\nENTRY main {{\n"
        + "\n".join(lines)
        + f"\n zero = s32[] constant(0)\n start = {state} tuple(zero, {', '.join(starts[:count])})"
        + f"\n ROOT end = {state} while(start), condition={name}_more, body={name}\n}}"
    )


def check(ranks, program, inputs, expected, **options):
    result = collsim.run(program, [x.copy() for x in inputs], **options, **ranks)
    if not ranks or not ranks["comm"].rank:
        np.testing.assert_array_equal(result.outputs[1:], expected)
    return result
