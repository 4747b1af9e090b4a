"""Give every op of a fused program a kernel: a function from buffers to buffers."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from collsim.dialects import mhlo, probe, scalar, scf, tensor
from collsim.dialects.sparse_tensor import touches_sparse
from collsim.errors import Invalid, located
from collsim.ir import Array, DType, Op, Region, TensorType, Trait, Type
from collsim.kernels.buffer import (
    Buffer,
    Kernel,
    Loops,
    RowMap,
    distinct,
    join,
    select_rows,
    uniform,
)
from collsim.kernels.counters import guessed_trips, with_shortcut
from collsim.kernels.dynamic import dynamic_kernel
from collsim.kernels.products import Multiplier
from collsim.kernels.reducer import Reducer
from collsim.kernels.reference import NumpyNest
from collsim.kernels.team import Team
from collsim.kernels.work import Recordable, Work, recordable
from collsim.lower import nest
from collsim.lower.body import regroupable_combiners

_RUNTIME_OPS = (
    scf.while_,
    scf.index_switch,
    mhlo.replica_id,
    mhlo.partition_id,
    mhlo.infeed,
    mhlo.outfeed,
    mhlo.async_done,
)
# What `auto` weighs, in seconds. These are fixed, not measured during the run, so that every rank
# makes the same choice and a run gives the same bits each time.
_LOADING_LLVM = 0.08
_COMPILING = 0.008
_NUMPY_CALL = 3e-6
_NUMPY_ELEMENT = 0.7e-9


class Engine:
    def __init__(
        self,
        body: Region,
        *,
        choice: str,
        devices: int,
        repeat: int,
        custom_calls: Mapping[str, Callable[..., Any]],
        team: Team | None,
    ) -> None:
        self.choice = choice
        self.custom_calls = custom_calls
        self._kernels: dict[Op, Kernel] = {}
        self._reducers: dict[Op, Reducer] = {}
        runs: Counter[nest.Nest] = Counter()
        nest_ops = []
        for op, count in _ops_with_counts(body, repeat):
            with located(op.location):
                if op.definition is nest.loop_nest:
                    nest_ops.append(op)
                    if choice != "auto" or probe.FOR_PROBES not in op.annotations:
                        runs.update(dict.fromkeys(op["nests"], count))
                elif op.definition in (mhlo.all_reduce, mhlo.reduce_scatter):
                    self._reducers[op] = Reducer(op.regions[0], choice)
                elif op.definition not in _RUNTIME_OPS and not op.definition.has(Trait.COLLECTIVE):
                    self._kernels[op] = _kernel(op, self)

        native = {"reference": [], "jit": list(runs)}.get(choice)
        if native is None:
            native = _worth_compiling(runs, devices)
        loops: dict[nest.Nest, Loops] = {}
        if native:
            from collsim.kernels.llvm.compiler import compile_nests

            loops.update(zip(native, compile_nests(native, team), strict=True))
        for op in nest_ops:
            kernel = _nest_kernel(op, [loops.get(n) or NumpyNest(n) for n in op["nests"]])
            self._kernels[op] = with_shortcut(op, kernel)

    def kernel(self, op: Op) -> Kernel:
        """It takes the operands and the number of devices that they are for."""
        return self._kernels[op]

    def reducer(self, op: Op) -> Reducer:
        return self._reducers[op]


def _ops_with_counts(region: Region, count: int) -> Iterator[tuple[Op, int]]:
    """Each op, with a guess at how often it runs."""
    for op in region.ops:
        yield op, count
        if op.definition in (scf.while_, scf.index_switch):
            trips = guessed_trips(op) if op.definition is scf.while_ else 1
            for inner in op.regions:
                yield from _ops_with_counts(inner, count * trips)


def _worth_compiling(runs: Mapping[nest.Nest, int], devices: int) -> list[nest.Nest]:
    """Nests with the same body mostly share a kernel, so they are judged together."""
    seconds: dict[Hashable, float] = defaultdict(float)
    for loops, count in runs.items():
        steps = len(loops.body.nodes) + 3
        if loops.combiner:
            steps += 2 if loops.reductions and regroupable_combiners(loops.combiner) else 30
        each = _NUMPY_CALL + _NUMPY_ELEMENT * loops.points * devices
        seconds[loops.body, loops.combiner] += count * steps * each
    savings = {key: spent - _COMPILING for key, spent in seconds.items() if spent > _COMPILING}
    if sum(savings.values()) < _LOADING_LLVM:
        return []
    return [loops for loops in runs if (loops.body, loops.combiner) in savings]


def _storage(type_: Type) -> tuple[tuple[int, ...], np.dtype[Any]]:
    if isinstance(type_, TensorType):
        return type_.dims, type_.dtype.numpy
    return ((), type_.numpy) if isinstance(type_, DType) else ((0,), np.dtype(bool))


def _nest_kernel(op: Op, nests: Sequence[Loops]) -> Recordable:
    storage = [_storage(result.type) for result in op.results]
    updates, in_place = op["updates"], op["in_place"]

    @recordable
    def run(work: Work, operands: Sequence[Buffer], devices: int) -> list[Buffer]:
        result_map, rows, tables = join(tuple([operand.map for operand in operands]), devices)
        outputs = [work.empty((rows, *shape), dtype) for shape, dtype in storage[updates:]]
        for operand, table, (shape, _) in zip(operands, tables, storage[:updates], strict=False):
            if in_place and table.is_distinct:
                data = operand.data[:rows]
            else:
                data = work.empty((rows, *operand.data.shape[1:]), operand.data.dtype)
                work.take_rows(operand.data, table.rows, data)
            outputs.append(data.reshape(rows, *shape))
        arrays = outputs + [operand.data for operand in operands]
        tables = (distinct(rows),) * len(outputs) + tables
        for loops in nests:
            work.do(loops, arrays, tables, rows)
        return [Buffer(output, result_map) for output in outputs]

    return run


def _kernel(op: Op, engine: Engine) -> Kernel:
    if touches_sparse(op):
        from collsim.kernels.sparse.kernels import SparseKernel

        return SparseKernel(op)
    if kernel := dynamic_kernel(op, engine):
        return kernel
    match op.definition:
        case nest.matrix_product:
            return _product_kernel(op)
        case probe.observe:
            observe: Kernel = op["kernel"]
            return observe
        case nest.view:
            shape, _ = _storage(op.result.type)
            return recordable(
                lambda work, xs, _: [Buffer(xs[0].data.reshape(len(xs[0].data), *shape), xs[0].map)]
            )
        case nest.copy:
            return recordable(lambda work, xs, _: [Buffer(work.copied(xs[0].data), xs[0].map)])
        case scalar.constant:
            data = np.ascontiguousarray(op["value"].array[np.newaxis])
            return recordable(lambda work, _, devices: [Buffer(data, uniform(devices))])
        case tensor.empty | mhlo.after_all:
            shape, dtype = _storage(op.result.type)
            zeros = np.broadcast_to(np.zeros((), dtype), (1, *shape))
            return recordable(lambda work, _, count: [Buffer(work.copied(zeros), uniform(count))])
    from collsim.kernels import library

    if op.definition in library.OPS:
        kernel = _library_kernel(op, library.prepare(op, engine.custom_calls))
        # The user's function may keep the arrays that it is given, and a replay overwrites them.
        may_be_users = engine.custom_calls and op.definition is mhlo.custom_call
        return (lambda xs, devices: kernel(xs, devices)) if may_be_users else kernel
    name = op.attrs.get("opcode") or op.definition.hlo or op.definition.name
    raise Invalid(f"collsim cannot run {name}")


def _product_kernel(op: Op) -> Recordable:
    shape, dtype = _storage(op.result.type)
    multiply = Multiplier(op["product"], dtype.itemsize)

    @recordable
    def run(work: Work, operands: Sequence[Buffer], devices: int) -> list[Buffer]:
        lhs, rhs = operands
        result_map, rows, tables = join((lhs.map, rhs.map), devices)
        result = work.empty((rows, *shape), dtype)
        for views in multiply.views((lhs.data, rhs.data, result), tables):
            work.do(np.matmul, *views)
        return [Buffer(result, result_map)]

    return run


def _library_kernel(op: Op, function: Callable[..., Sequence[Array]]) -> Recordable:
    has_effect = op.has_effect

    def compute(operands: Sequence[Buffer], tables: Sequence[RowMap], rows: int) -> list[Array]:
        arrays = [
            x.data[:1] if table.is_uniform and not has_effect else select_rows(x.data, table)
            for x, table in zip(operands, tables, strict=False)
        ]
        with located(op.location), np.errstate(all="ignore"):
            results = function(*arrays)
        return [np.broadcast_to(result, (rows, *result.shape[1:])) for result in results]

    @recordable
    def run(work: Work, operands: Sequence[Buffer], devices: int) -> list[Buffer]:
        maps = [operand.map for operand in operands] + [distinct(devices)] * has_effect
        result_map, rows, tables = join(tuple(maps), devices)
        return [Buffer(data, result_map) for data in work.results(compute, operands, tables, rows)]

    return run
