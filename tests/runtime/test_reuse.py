"""A collective that writes to its operand's memory harms no value that is still needed."""

import random

import numpy as np
import pytest
from runtime.loops import PLUS, check, loop, module

import collsim
from collsim.collectives import movement, reduction, routes

WIDTH = routes.LARGE_CELL // 4
ROW = f"u32[{WIDTH}]"
STATE = f"(s32[], {ROW}, {ROW})"
BRANCHES = f"""
plain {{\n ROOT a = {ROW} parameter(0)\n}}
alone {{\n a = {ROW} parameter(0)
 ROOT b = {ROW} all-reduce(a), replica_groups=SINGLY, to_apply=plus\n}}
"""


@pytest.fixture(autouse=True)
def small_rows_circulate(monkeypatch):
    monkeypatch.setattr(movement, "_CIRCULATED_ROW_BYTES", routes.LARGE_CELL)


def braced(rows):
    return str([list(row) for row in rows]).replace("[", "{").replace("]", "}")


def permute(operand, pairs):
    return f"{ROW} collective-permute({operand}), source_target_pairs={braced(pairs)}"


def permuted(x, pairs):
    result = np.zeros_like(x)
    for source, target in pairs:
        result[target] = x[source]
    return result


def random_pairs(draw, devices):
    ring = [(device, (device + 1) % devices) for device in range(devices)]
    shuffled = list(enumerate(draw.sample(range(devices), devices)))
    return draw.choice([ring, ring, ring[:-1], shuffled, shuffled[1:]])


def rings(seed):
    """An inner loop passes a value round and reads it afterwards. The outer loop starts it on a
    value that it still needs, and which may share memory with another."""
    draw = random.Random(seed)
    devices, inner_trips, outer_trips = draw.randint(2, 11), draw.randint(0, 7), draw.randint(1, 4)
    pairs, parts = random_pairs(draw, devices), seed % 3 == 0
    inner = [
        "id = u32[] replica-id()\n two = u32[] constant(2)",
        f"low = pred[] compare(id, two), direction=LT\n kept = {ROW} "
        + (
            "conditional(low, c1, c1), true_computation=alone, false_computation=plain"
            if parts
            else "copy(c1)"
        ),
        f"passed = {permute('c0', pairs)}",
        f"twice = {ROW} add(kept, kept)\n sum = {ROW} add(twice, c0)",
    ]
    leaders = [list(range(at, min(at + 2, devices))) for at in range(0, devices - 1, 2)]
    shares = seed % 2 and not devices % 2
    shared = f"collective-broadcast(c0), replica_groups={braced(leaders)}" if shares else "copy(c0)"
    outer = [
        f"zero = s32[] constant(0)\n first = {ROW} {shared}",
        f"start = {STATE} tuple(zero, first, c1)",
        f"end = {STATE} while(start), condition=inner_more, body=inner",
        f"last = {ROW} get-tuple-element(end), index=1",
        f"total = {ROW} get-tuple-element(end), index=2\n mixed = {ROW} xor(total, c0)",
    ]
    text = (
        BRANCHES.replace("SINGLY", braced([device] for device in range(devices)))
        + loop("inner", [ROW] * 2, inner, ["passed", "sum"], inner_trips)
        + loop("outer", [ROW] * 2, outer, ["last", "mixed"], outer_trips)
    )
    inputs = list(
        np.random.default_rng(seed).integers(1 << 32, size=(2, devices, WIDTH), dtype="u4")
    )
    x, total = inputs
    for _ in range(outer_trips):
        before, x = x, x[::2].repeat(2, axis=0) if shares else x
        for _ in range(inner_trips):
            x, total = permuted(x, pairs), 2 * total + x
        total = total ^ before
    return module(text, "outer", [ROW] * 2, ["p0", "p1"], devices), inputs, [x, total]


@pytest.mark.parametrize("repeat", [1, 3])
@pytest.mark.parametrize("seed", range(30))
def test_a_value_that_goes_round_a_loop(ranks, seed, repeat):
    check(ranks, *rings(seed), repeat=repeat, engine="reference")


def test_rows_that_stay_on_a_rank_are_copied_at_most_once(ranks, monkeypatch):
    copied, copies = movement._copied, []
    monkeypatch.setattr(movement, "_copied", lambda *given: copies.append(1) or copied(*given))
    pairs = [(device, (device + 1) % 8) for device in range(8)]
    body = loop("step", [ROW], [f"passed = {permute('c0', pairs)}"], ["passed"], 11)
    x = np.random.default_rng(0).integers(99, size=(8, WIDTH), dtype="u4")

    check(ranks, module(body, "step", [ROW], ["p0"], 8), [x], [np.roll(x, 11, axis=0)])

    assert len(copies) <= 1


@pytest.mark.parametrize("repeat", [1, 3])
@pytest.mark.parametrize("devices", [2, 4, 6])
@pytest.mark.parametrize("later", ["x", "twice", "grid", "sum"])
def test_an_all_reduce_of_a_value_that_may_be_needed_later(ranks, devices, later, repeat):
    grid = f"u32[2,{WIDTH // 2}]"
    back = f"reshape({later})" if later in ("grid", "sum") else f"copy({later})"
    program = collsim.parse(
        f"HloModule m, replica_count={devices}\n{PLUS}\nENTRY main {{\n x = {ROW} parameter(0)\n"
        f"twice = {ROW} add(x, x)\n grid = {grid} reshape(twice)\n"
        f"both = ({grid}, {ROW}) all-reduce(grid, x), replica_groups={{}}, to_apply=plus\n"
        f"sum = {grid} get-tuple-element(both), index=0\n flat = {ROW} reshape(sum)\n"
        f"old = {ROW} {back}\n ROOT all = ({ROW}, {ROW}, {ROW}) tuple(x, flat, old)\n}}"
    )
    x = np.random.default_rng(0).integers(99, size=(devices, WIDTH), dtype="u4")
    total = np.tile(2 * x.sum(0), (devices, 1))
    check(ranks, program, [x], [total, {"x": x, "sum": total}.get(later, 2 * x)], repeat=repeat)


@pytest.mark.mpi
def test_an_all_reduce_of_a_spent_value_copies_nothing(comm, monkeypatch):
    monkeypatch.delattr(reduction._Reduction, "_fold")
    lines = [f"twice = {ROW} add(c0, c0)"]
    lines.append(f"sum = {ROW} all-reduce(twice), replica_groups={{}}, to_apply=plus")
    program = module(loop("step", [ROW], lines, ["sum"], 1), "step", [ROW], ["p0"], comm.size)
    x = np.ones((comm.size, WIDTH), np.uint32)

    check({"comm": comm}, program, [x], [x * 2 * comm.size])
