"""Native code stays inside its buffers, and is loaded only from a cache that can be trusted."""

import os
import stat

import numpy as np
import pytest
from one_device import binary, run, shape

from collsim.kernels.llvm.cache import KernelCache

EXTREMES = [-(2**63), -(2**31), -9, -1, 0, 1, 2, 5, 17, 255, 2**31 - 1, 2**32, 2**63 - 1]


def case(seed):
    """An array, a window in it, and starts of any integer type that are mostly outside it."""
    rng = np.random.default_rng(seed)
    x = rng.integers(100, size=(rng.integers(1, 7), rng.choice([1, 3, 19, 40]))).astype(np.int32)
    window = [int(rng.integers(1, n + 1)) for n in x.shape]
    dtype = rng.choice(["i1", "u1", "i4", "u4", "i8", "u8"])
    starts = rng.choice(EXTREMES, (21, 2)).astype(dtype)
    starts[:4] = rng.integers(3, size=(4, 2))
    return x, window, starts[rng.permutation(21)]


def clamped(start, x, window):
    firsts = [min(max(int(s), 0), n - w) for s, n, w in zip(start, x.shape, window, strict=True)]
    return tuple(slice(first, first + w) for first, w in zip(firsts, window, strict=True))


@pytest.mark.parametrize("seed", range(12))
def test_gather_clamps_any_index(seed, guarded):
    x, (rows, columns), starts = case(seed)
    body = f"""ROOT y = s32[21,{rows},{columns}] gather(p0, p1), offset_dims={{1,2}},
        collapsed_slice_dims={{}}, start_index_map={{0,1}}, index_vector_dim=1,
        slice_sizes={{{rows},{columns}}}"""

    got = run(body, x, starts, engine="jit")

    np.testing.assert_array_equal(got, [x[clamped(s, x, (rows, columns))] for s in starts])


@pytest.mark.parametrize("seed", range(12))
def test_scatter_drops_any_window_that_is_outside(seed, guarded):
    x, window, starts = case(seed)
    updates = np.arange(21 * np.prod(window), dtype=np.int32).reshape(21, *window)
    body = f"""ROOT y = {shape(x)} scatter(p0, p1, p2), update_window_dims={{1,2}},
        inserted_window_dims={{}}, scatter_dims_to_operand_dims={{0,1}}, index_vector_dim=1,
        to_apply=plus"""
    plus = binary("plus", "s32", "ROOT r = s32[] add(a, b)")

    got = run(body, x, starts, updates, engine="jit", computations=plus)

    for start, update in zip(starts.tolist(), updates, strict=True):
        box = clamped(start, x, window)
        if [edge.start for edge in box] == start:
            x[box] += update
    np.testing.assert_array_equal(got, x)


@pytest.mark.parametrize("seed", range(12))
def test_dynamic_slices_clamp_any_start(seed, guarded):
    x, (rows, columns), starts = case(seed)
    body = f"""part = s32[{rows},{columns}] dynamic-slice(p0, p1, p2),
            dynamic_slice_sizes={{{rows},{columns}}}
        ROOT y = {shape(x)} dynamic-update-slice(p0, part, p3, p4)"""

    got = run(body, x, *starts[0], *starts[1], engine="jit")

    x[clamped(starts[1], x, (rows, columns))] = x[clamped(starts[0], x, (rows, columns))].copy()
    np.testing.assert_array_equal(got, x)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("COLLSIM_CACHE", str(tmp_path / "kernels"))
    KernelCache().put("k", b"machine code")
    assert KernelCache().get("k") == b"machine code"
    return tmp_path / "kernels"


@pytest.mark.parametrize("shared", [".", "k.o"])
@pytest.mark.parametrize("permission", [stat.S_IWGRP, stat.S_IWOTH])
def test_a_cache_that_others_can_write_is_not_loaded(cache, shared, permission):
    os.chmod(cache / shared, (cache / shared).stat().st_mode | permission)

    assert KernelCache().get("k") is None


def test_a_kernel_under_another_name_is_not_loaded(cache):
    (cache / "k.o").rename(cache / "other.o")

    assert KernelCache().get("other") is None


def test_a_damaged_cache_is_rebuilt(cache, cli, configs):
    command = ("run", configs / "programs" / "tuple_reducer.hlo", "--engine", "jit", "--out")
    cli(*command, "first")
    kernels = {path: path.read_bytes() for path in cache.glob("k?*.o")}
    for path, code in kernels.items():
        path.write_bytes(code[:-40] + b"\xcc" * 20)

    cli(*command, "second")

    assert kernels
    assert kernels == {path: path.read_bytes() for path in kernels}
    first, second = (np.load(cache.parent / name / "outputs.npz") for name in ("first", "second"))
    np.testing.assert_array_equal(first["out0"], second["out0"])


@pytest.mark.parametrize("length", [2, 5, 16, 37, 64])
def test_loads_that_are_shuffled_stay_inside(length, guarded):
    x = np.arange(2 * length - 1, dtype=np.float32)
    z = (x[:length] + 1j * x[-length:]).astype(np.complex64)
    body = f"""even = f32[{length}] slice(p0), slice={{[0:{len(x)}:2]}}
        back = {shape(x)} reverse(p0), dimensions={{0}}
        square = {shape(z)} multiply(p1, p1)
        ROOT y = (f32[{length}], {shape(x)}, {shape(z)}) tuple(even, back, square)"""

    got = run(body, x, z, engine="jit")

    for ours, expected in zip(got, [x[::2], x[::-1], z * z], strict=True):
        np.testing.assert_array_equal(ours, expected)


@pytest.mark.parametrize("seed", range(16))
def test_a_transpose_in_tiles_stays_inside(seed, guarded):
    rng = np.random.default_rng(seed)
    dims = [*rng.choice([8, 15, 16, 17, 40, 64], 2), rng.choice([33, 64, 81])]
    order = [(2, 1, 0), (0, 2, 1), (1, 2, 0), (2, 0, 1)][seed % 4]
    x = rng.integers(200, size=dims).astype(["f4", "u1", "f8", "?", "f2"][seed % 5])
    turned = x.transpose(order)
    body = f"""t = {shape(turned)} transpose(p0), dimensions={{{",".join(map(str, order))}}}
        ROOT y = {shape(turned)} maximum(t, p1)"""
    floor = rng.integers(2, size=turned.shape).astype(x.dtype)

    np.testing.assert_array_equal(run(body, x, floor, engine="jit"), np.maximum(turned, floor))
