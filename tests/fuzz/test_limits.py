import cProfile
import io
import zipfile
from pathlib import Path

import numpy as np
import pytest
from fuzz.large import LARGE
from fuzz.oversized import OVERSIZED, call_tree, command_for, entry, function

import collsim
from collsim import limits

LIMITS = [value for value in vars(limits).values() if isinstance(value, limits.Limit)]


@pytest.mark.parametrize("name", OVERSIZED)
def test_a_refusal_names_its_limit(name, tmp_path, command):
    status, output = command(*command_for(name, tmp_path))

    assert status == 2
    assert f"is past the limit of {OVERSIZED[name][0]}" in output


def test_every_limit_is_tested_and_documented():
    table = (Path(__file__).parents[2] / "docs/limits.md").read_text()

    assert {limit for limit, _ in OVERSIZED.values()} == set(LIMITS)
    assert [limit for limit in LIMITS if f"| {limit} |" not in table] == []


def test_an_endless_file_is_refused():
    with pytest.raises(collsim.InputError, match=str(limits.STREAM_BYTES)):
        collsim.load("/dev/zero")


def nested_conditionals(depth):
    first = "c0 { x = s32[] parameter(0)  y = s32[] negate(x) }\n"
    return first + "".join(
        f"c{n + 1} {{ x = s32[] parameter(0)\n"
        f"y = s32[] conditional(x, x), branch_computations={{c{n}}} }}\n"
        for n in range(depth - 1)
    )


def highest_rank():
    shape = f"f32[{'1,' * (limits.RANK.most - 1)}2]"
    return entry(f"x = {shape} parameter(0)", f"y = {shape} negate(x)")


AT_THE_LIMIT = {
    "regions.hlo": nested_conditionals(limits.NESTING.most),
    "calls.mlir": call_tree(limits.NESTING.most - 2, 1),
    "rank.hlo": highest_rank(),
}


@pytest.mark.parametrize("name", AT_THE_LIMIT)
def test_a_program_at_a_limit_passes_every_stage(name, tmp_path, command, engine):
    (tmp_path / name).write_text(AT_THE_LIMIT[name])

    for words in (
        ["run", "--engine", engine],
        ["predict", "--system", "h100"],
        ["check", "--mesh", "a=2"],
        *(["opt", "--to", stage] for stage in ("hlo", "stablehlo", "linalg")),
    ):
        status, output = command(*words, name)
        assert status == 0, output


def npy(shape, data=b"", descr="<f4"):
    file = io.BytesIO()
    header = {"descr": descr, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file, header)
    return file.getvalue() + data


@pytest.mark.parametrize(
    ("member", "compression", "cause"),
    [
        (npy((1, 1 << 40)), zipfile.ZIP_DEFLATED, "ends early"),
        (npy((0, 1 << 62)), zipfile.ZIP_STORED, str(limits.ELEMENTS)),
        (npy((1, -1), bytes(4)), zipfile.ZIP_STORED, "its shape is"),
        (npy((1, 1), bytes(8), "|O"), zipfile.ZIP_STORED, "pickled"),
        (npy((1, 1), bytes(4)), zipfile.ZIP_BZIP2, "not compressed as NumPy"),
        (b"\x93NUMPY\x02\x00\xff\xff\xff\xff" + bytes(1 << 20), zipfile.ZIP_DEFLATED, "header"),
    ],
    ids=["huge", "empty", "negative", "objects", "bzip2", "header"],
)
def test_an_arrays_header_is_not_trusted(member, compression, cause, tmp_path):
    with zipfile.ZipFile(tmp_path / "in.npz", "w", compression) as archive:
        archive.writestr("in0.npy", member)
    any_length = collsim.parse(function(argument="tensor<?xf32>"))

    with pytest.raises(collsim.InputError, match=cause):
        collsim.run(any_length, tmp_path / "in.npz")


def test_the_best_compression_is_not_taken_for_a_false_claim(tmp_path):
    np.savez_compressed(tmp_path / "in.npz", in0=np.zeros((1, 1 << 22), np.float32))

    result = collsim.run(collsim.parse(function(argument="tensor<?xf32>")), tmp_path / "in.npz")

    assert result.outputs[0].shape == (1, 1 << 22)


def calls_made(action):
    profile = cProfile.Profile()
    assert profile.runcall(action)[0] == 0
    return sum(entry.callcount for entry in profile.getstats())


@pytest.mark.parametrize("name", ["tuple.hlo", "tuple_partitioned.hlo", "packed.hlo"])
def test_a_wide_concatenate_takes_calls_in_proportion_to_its_operands(name, tmp_path, command):
    text_of, _, words, _ = LARGE[name]
    calls = []
    for operands in (50, 50, 400):  # the first also imports
        (tmp_path / name).write_text(text_of(operands))
        calls.append(calls_made(lambda: command(*(word.format(name) for word in words))))

    assert calls[2] < 10 * calls[1]
