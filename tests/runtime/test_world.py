import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from collsim import host
from collsim.errors import CollsimError, InputError, Location, SourceFile
from collsim.ir import Grid, TensorType, dtypes
from collsim.runtime import World
from collsim.runtime.sharing import with_shared_rows

MPIRUN = shutil.which("mpirun", path=f"{Path(sys.executable).parent}{os.pathsep}{os.defpath}")
outside_a_job = pytest.mark.skipif(host.launch() is not None, reason="starts processes itself")
needs_mpirun = pytest.mark.skipif(MPIRUN is None, reason="needs mpirun")


def python(code, *launcher, **environment):
    command, environment = [*launcher, sys.executable, "-c", code], os.environ | environment
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=40)


def test_blobs_reach_every_rank(world):
    assert world.exchange(b"x" * world.rank) == [b"x" * rank for rank in range(world.size)]
    assert world.broadcast(None if world.rank else b"plan") == b"plan"


@pytest.mark.parametrize("devices", [1, 3, 8])
@pytest.mark.parametrize("shape", [(), (0,), (2, 3)])
@pytest.mark.parametrize("dtype", [dtypes.PRED, dtypes.BF16, dtypes.C128])
def test_gather_undoes_scatter(world, devices, shape, dtype):
    values = np.random.default_rng(0).integers(3, size=(devices, *shape)).astype(dtype.numpy)
    type_, grid = TensorType(shape, dtype), Grid(devices)
    buffer = world.scatter(None if world.rank else values, type_, grid)
    gathered = world.gather(buffer, type_, grid)
    assert buffer.map.devices == len(world.devices(grid))
    assert gathered is None if world.rank else np.array_equal(gathered, values)


def test_rows_are_shared_only_when_all_their_bits_are_equal():
    values = np.zeros((4, 1000), np.float32)
    values[1, 501] = -0.0
    values[3] = 1
    buffer = with_shared_rows(values)
    assert buffer.map.rows.tolist() == [0, 1, 0, 2]
    assert buffer.expanded().tobytes() == values.tobytes()


def test_an_error_on_the_last_rank_is_raised_on_all(world):
    place = Location(SourceFile("step.hlo", "first\n  x = bad\n"), 2, 7, "x", "train.py", 41)
    error = InputError("no such op", place, ["remove it"])
    with pytest.raises(InputError) as raised, world.agree(), world.agree():
        if world.rank == world.size - 1:
            raise error
    assert str(raised.value) == str(error)


def test_the_lowest_rank_that_fails_is_believed(world):
    with pytest.raises(InputError, match="on rank 0"), world.agree():
        raise InputError(f"on rank {world.rank}")


def test_an_error_calls_other_ranks_out_of_a_transfer_and_the_world_still_works(world):
    fails = world.rank == world.size - 1
    with pytest.raises(KeyError if fails else CollsimError, match="lost"), world.agree():
        if fails:
            raise KeyError("lost")
        world.exchange(b"never answered")
    assert world.exchange(b"again") == [b"again"] * world.size


def test_cores_are_split_among_the_ranks_that_may_use_them():
    assert host.core_share(range(6), [range(6)] * 3) == 2
    assert host.core_share([0, 1], [[0, 1], [2, 3]]) == 2
    assert host.core_share([0, 1], [[0, 1]] * 4) == 0.5


def test_guard_turns_any_exception_into_one_message(capsys):
    with pytest.raises(SystemExit) as raised, World().guard():
        raise MemoryError
    assert raised.value.code == 4
    assert capsys.readouterr().err.startswith("error: out of memory")


@outside_a_job
def test_without_a_launcher_no_mpi_is_loaded():
    code = "import sys, collsim.runtime as r; print(r.World.join().size, 'mpi4py' in sys.modules)"
    assert python(code).stdout == "1 False\n"


@outside_a_job
def test_a_launcher_without_a_library_is_explained():
    code = "import sys, collsim.runtime as r; sys.modules['mpi4py'] = None; r.World.join()"
    assert "pip install mpich" in python(code, PMI_RANK="0", PMI_SIZE="2").stderr


GUARDED = """
import time
from collsim.errors import InputError
from collsim.runtime import World
world = World.join()
with world.guard():
    if world.rank in {failing}:
        raise {error}
    {others}
"""


@outside_a_job
@needs_mpirun
@pytest.mark.parametrize(
    ("failing", "error", "others", "code", "message"),
    [
        ([2], "InputError('bad')", "world.exchange(b'x')", 2, "error: bad"),
        ([1], "KeyboardInterrupt", "pass", 130, "error: interrupted"),
        ([0, 1, 2], "ValueError('odd')", "pass", 4, "error: unexpected ValueError: odd"),
        ([1, 2], "InputError('bad')", "time.sleep(600)", 2, "error: bad"),
    ],
)
def test_guard_ends_every_rank_with_one_message(failing, error, others, code, message):
    program = GUARDED.format(failing=failing, error=error, others=others)
    done = python(program, MPIRUN, "-n", "3")
    assert done.returncode == code
    assert [line for line in done.stderr.splitlines() if line.startswith("error")] == [message]
    assert done.stdout == ""
    assert "Traceback" not in done.stderr and "MPI_Abort" not in done.stderr
