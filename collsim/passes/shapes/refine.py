"""Get a program with shape ops or dynamic dimensions ready for lowering.

What can be static becomes static. The rest is left for the run, in forms that it can check.
"""

from __future__ import annotations

from collections.abc import Sequence

from collsim.dialects import mhlo, scalar, shape, tensor
from collsim.dialects.sparse_tensor import touches_sparse
from collsim.errors import Invalid, Location, located
from collsim.ir import (
    OPS,
    Builder,
    Dynamic,
    Literal,
    Op,
    OpDef,
    Region,
    Rules,
    TensorType,
    Trait,
    Type,
    Value,
)
from collsim.ir.affine import identity
from collsim.ir.dtypes import PRED, S32
from collsim.ir.rewrite import inline
from collsim.passes.shapes.analysis import Analysis
from collsim.passes.shapes.building import as_shape, cast_if_needed
from collsim.passes.shapes.simplify import simplified
from collsim.passes.shapes.specialise import computes_shapes, is_static, shape_operands, specialise

_AS_MHLO: dict[OpDef, OpDef] = {
    scalar.add: mhlo.add,
    scalar.sub: mhlo.subtract,
    scalar.mul: mhlo.multiply,
    scalar.div: mhlo.divide,
    scalar.rem: mhlo.remainder,
    scalar.maximum: mhlo.maximum,
    scalar.minimum: mhlo.minimum,
    scalar.and_: mhlo.and_,
    scalar.or_: mhlo.or_,
    scalar.xor: mhlo.xor,
    scalar.neg: mhlo.negate,
    scalar.compare: mhlo.compare,
    scalar.select: mhlo.select,
    scalar.convert: mhlo.convert,
}


def refined(body: Region) -> Region:
    """`body` has no calls."""
    refiner, folding, guarding = _Refiner(), Rules(), Rules()
    folding.rule(shape.assuming)(lambda b, op: inline(b, op.regions[0], ()))
    folding.rule(shape.const_witness)(_failing_witness)
    folding.rule(mhlo.custom_call)(_padding_call)
    folding.rule(shape.const_shape, shape.shape_of, tensor.dim)(refiner.constant)
    folding.rule(tensor.cast)(_fold_casts)
    for definition in OPS.values():
        if not computes_shapes(definition) and definition not in mhlo.CONTROL_FLOW:
            folding.rule(definition)(refiner.trim)
            folding.rule(definition)(refiner.make_static)
    guarding.rule(*_AS_MHLO)(_as_mhlo)
    guarding.rule(tensor.extract)(refiner.check_position)
    guarding.rule(mhlo.dynamic_broadcast_in_dim, mhlo.dynamic_iota)(refiner.check_extents)
    guarding.rule(mhlo.while_)(_check_carried)
    return guarding.apply(simplified(folding.apply(body)))


def with_checked_results(body: Region, stated: Sequence[Type], at: Location) -> Region:
    """A copy, call or loop may be declared static though the value that it passes on is not."""
    tail = Builder()
    results = []
    for value, type_ in zip(body.results, stated, strict=True):
        tail.location = value.op.location if value.op else at
        with located(tail.location):
            results.append(_checked(tail, value, type_))
    return Region(body.arguments, [*body.ops, *tail.ops], tuple(results), body.flops)


def _checked(b: Builder, value: Value, *stated: Type) -> Value:
    """With a cast for each extent that is dynamic, but is stated as a number."""
    for type_ in stated:
        if isinstance(value.type, TensorType) and isinstance(type_, TensorType):
            pairs = zip(value.type.shape, type_.shape, strict=True)
            dims = tuple(dim if isinstance(dim, int) else own for own, dim in pairs)
            if dims != value.type.shape:
                value = b.emit(tensor.cast, value, result=value.type.with_shape(dims))
    return value


def _check_carried(b: Builder, op: Op) -> Sequence[Value] | None:
    """Kernels trust a static type, so what a loop carries must be held against it."""
    condition, body = op.regions
    slots = zip(op.operands, condition.argument_types, body.argument_types, strict=True)
    operands = [_checked(b, *slot) for slot in slots]
    checked = with_checked_results(body, condition.argument_types, op.location)
    checked = with_checked_results(checked, body.argument_types, op.location)
    if not b.ops and checked.results == body.results:
        return None
    return b.copy(op, operands, (condition, checked)).results


def _uncast(value: Value) -> Value:
    """The static value behind a cast that only forgets extents."""
    op = value.op
    if op and op.definition is tensor.cast and op.operands[0].tensor.is_static:
        return op.operands[0]
    return value


def _fold_casts(b: Builder, op: Op) -> Value | None:
    source = _uncast(op.operands[0])
    return source if source.type == op.result.type else None


def _failing_witness(b: Builder, op: Op) -> Value | None:
    if op["passing"]:
        return None
    false = b.emit(scalar.constant, value=scalar.literal(False, PRED), is_scalar=True)
    return b.emit(shape.cstr_require, false, message="the witness is the constant false")


def _padding_call(b: Builder, op: Op) -> Value | list[Value] | None:
    """XLA's two custom calls between a bounded array and a full one with its sizes."""
    target = op["call_target_name"]
    if target not in ("PadToStatic", "SliceToDynamic"):
        return None
    padding = target == "PadToStatic"
    many, one = (op.results, op.operands) if padding else (op.operands, op.results)
    if len(one) != 1 or len(many) != 1 + one[0].tensor.rank:
        raise Invalid(f"{target} needs a bounded array, and a full one with a size a dimension")
    source, *sizes = op.operands
    if padding:
        bounds = (Literal.of(bound, TensorType((), S32)) for bound in many[0].tensor.dims)
        sizes = [b.emit(mhlo.constant, value=bound) for bound in bounds]
    value = source
    for axis, size in enumerate(sizes):
        if isinstance(one[0].tensor.shape[axis], Dynamic):
            value = b.emit(mhlo.set_dimension_size, value, size, dimension=axis)
    value = cast_if_needed(b, value, op.results[0].type)
    if not padding:
        return value
    return [
        value,
        *(b.emit(mhlo.get_dimension_size, source, dimension=a) for a in range(len(sizes))),
    ]


def _as_mhlo(b: Builder, op: Op) -> Value | None:
    """MHLO's ops take tensors, and give a division by zero a value where a CPU would trap."""
    result = op.result.type
    if not isinstance(result, TensorType):
        if op.definition not in (scalar.div, scalar.rem):
            return None
        result = TensorType((), op.result.dtype)
    operands = [
        operand
        if isinstance(operand.type, TensorType)
        else b.emit(tensor.from_elements, operand, result=TensorType((), operand.dtype))
        for operand in op.operands
    ]
    attrs = {"comparison_direction": op["predicate"].upper()} if "predicate" in op.attrs else {}
    value = b.create(_AS_MHLO[op.definition], operands, attrs, results=[result]).result
    return value if result == op.result.type else b.emit(tensor.extract, value)


class _Refiner:
    def __init__(self) -> None:
        self.known = Analysis()

    def constant(self, b: Builder, op: Op) -> Value | None:
        if (numbers := self.known.constants(op.result)) is None:
            return None
        if op.definition is tensor.dim:
            value = scalar.literal(numbers[0], op.result.dtype)
            return b.emit(scalar.constant, value=value, is_scalar=True)
        literal = Literal.of(numbers, op.result.tensor.with_shape([len(numbers)]))
        return cast_if_needed(b, b.emit(scalar.constant, value=literal), op.result.type)

    def make_static(self, b: Builder, op: Op) -> Sequence[Value] | None:
        if is_static(op) or op.definition.has(Trait.COLLECTIVE) or touches_sparse(op):
            return None
        positions = shape_operands(op)
        data = [_uncast(x) for at, x in enumerate(op.operands) if at not in positions]
        if any(isinstance(x.type, TensorType) and not x.type.is_static for x in data):
            return None
        given = [self.known.constants(op.operands[at]) for at in positions]
        if None in given:
            return None
        results = specialise(b, op, data, [numbers or () for numbers in given])
        if not all(map(is_static, b.ops)):
            return None
        pairs = zip(results, op.results, strict=True)
        return [cast_if_needed(b, new, old.type) for new, old in pairs]

    def trim(self, b: Builder, op: Op) -> Sequence[Value] | None:
        """HLO lets a full array meet a bounded one. The full one is cut to the other's size."""
        kind = op.definition
        if is_static(op) or len(op.operands) < 2:
            return None
        if kind is mhlo.sort:
            maps = (identity(op.operands[0].tensor.rank),) * len(op.operands)
        elif index_map := kind.index_map and kind.index_map(op):
            maps = index_map.operands
        else:
            return None
        places = [
            (index.sole_loop, number, axis, self.known.extents(operand)[axis].constant)
            for number, (operand, map_) in enumerate(zip(op.operands, maps, strict=True))
            for axis, index in enumerate(map_)
            if index.sole_loop is not None
        ]
        operands = list(op.operands)
        leaders = {
            (loop, dim.bound): (op.operands[number], axis)
            for loop, number, axis, extent in places
            if isinstance(dim := op.operands[number].tensor.shape[axis], Dynamic)
            and dim.bound is not None
            and extent != dim.bound
        }
        for loop, number, axis, extent in places:
            if leader := leaders.get((loop, extent or -1)):
                size = b.emit(mhlo.get_dimension_size, leader[0], dimension=leader[1])
                operands[number] = b.emit(
                    mhlo.set_dimension_size, operands[number], size, dimension=axis
                )
        if not b.ops:
            return None
        stated = [result.type for result in op.results]
        types = kind.infer([operand.type for operand in operands], op.attrs, op.regions, stated)
        new = b.create(kind, operands, op.attrs, regions=op.regions, results=types)
        return [cast_if_needed(b, *pair) for pair in zip(new.results, stated, strict=True)]

    def check_position(self, b: Builder, op: Op) -> Value | None:
        """A read from a static array is not checked, so one that may miss gets a dynamic array."""
        source, *indices = op.operands
        if not source.tensor.is_static:
            return None
        positions = [(self.known.constants(index) or (-1,))[0] for index in indices]
        if all(0 <= at < n for at, n in zip(positions, source.tensor.dims, strict=True)):
            return None
        unsized = source.tensor.with_shape([Dynamic()] * len(indices))
        return b.emit(tensor.extract, cast_if_needed(b, source, unsized), *indices)

    def check_extents(self, b: Builder, op: Op) -> Value | None:
        """Leave the result only the static extents that are proved. A cast checks the others."""
        result, extents = op.result.tensor, self.known.elements(op.operands[-1])
        if extents is None or len(extents) != result.rank:
            return None
        pairs = zip(result.shape, as_shape(extents), strict=True)
        proved = result.with_shape(
            dim if dim == found or isinstance(dim, Dynamic) else Dynamic() for dim, found in pairs
        )
        if proved.shape == result.shape:
            return None
        value = b.create(op.definition, op.operands, op.attrs, results=[proved]).result
        return cast_if_needed(b, value, result)
