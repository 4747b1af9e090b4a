"""`bitcast` reads the same memory under another shape and layout."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from collsim.dialects import mhlo
from collsim.dialects.mhlo.elementwise import converted
from collsim.errors import Invalid
from collsim.ir import Builder, DType, Op, TensorType, Value, dtypes
from collsim.text.hlo.importer.foreign import opaque
from collsim.text.hlo.importer.site import Bundle, RuleTable, Site
from collsim.text.hlo.shapes import Shape

RULES = RuleTable()


class _Shuffle(NamedTuple):
    """A reshape to `dims`, then a transpose."""

    dims: tuple[int, ...]
    permutation: tuple[int, ...]

    @property
    def result(self) -> tuple[int, ...]:
        return tuple(self.dims[axis] for axis in self.permutation)

    @property
    def inverse(self) -> _Shuffle:
        return _Shuffle(self.result, tuple(map(self.permutation.index, range(len(self.dims)))))

    @property
    def moves_data(self) -> bool:
        axes = [axis for axis in self.permutation if self.dims[axis] != 1]
        return axes != sorted(axes)


@RULES.rule("bitcast")
def _bitcast(site: Site) -> Bundle:
    (operand,) = site.exactly(1)
    source, target = operand.shape, site.stated
    if not (source.tensor.is_static and target.tensor.is_static):
        return opaque(site)
    if source.tensor.nbytes != target.tensor.nbytes:
        if source.layout_details or target.layout_details:
            return opaque(site)
        raise Invalid(
            f"a bitcast keeps the size, but {source} has {source.tensor.nbytes} bytes"
            f" and {target} has {target.tensor.nbytes}"
        )
    tiled = not _tiled_alike(source, target)
    into_memory, from_memory = _memory_order(source, tiled), _memory_order(target, tiled)
    if into_memory is None or from_memory is None or not _can_reinterpret(source, target):
        return opaque(site)
    builder, first = site.builder, len(site.builder.ops)
    value = _shuffled(builder, operand.array, into_memory)
    value = _reinterpreted(builder, value, target.tensor.dtype)
    value = _shuffled(builder, value, [shuffle.inverse for shuffle in reversed(from_memory)])
    value = _reshaped(builder, value, target.tensor.dims)
    if len(builder.ops) == first:
        return Bundle(target, (value,))
    last: Op = builder.ops.pop()  # made again, to carry the instruction's annotations
    return site.emit(last.definition, last.operands, last.attrs)


def _major_to_minor(shape: Shape) -> _Shuffle:
    dims, layout = shape.tensor.dims, shape.minor_to_major
    return _Shuffle(dims, tuple(range(len(dims))) if layout is None else layout[::-1])


def _tiled_alike(source: Shape, target: Shape) -> bool:
    """Whether tiling moves and pads both sides in the same way, so that it cancels out."""
    tiles = source.tiles
    if not (tiles or target.tiles) or source.tensor.size == target.tensor.size == 1:
        return True
    if tiles != target.tiles or source.tensor.dtype.bits != target.tensor.dtype.bits:
        return False
    tile = tiles[0]
    if not tile or 0 in tile:
        return False
    left, right = (
        ((1,) * len(tile) + _major_to_minor(shape).result)[-len(tile) :]
        for shape in (source, target)
    )
    whole_tiles = left[0] % tile[0] == right[0] % tile[0] == 0
    return left[1:] == right[1:] and (left[0] == right[0] or whole_tiles)


def _memory_order(shape: Shape, tiled: bool) -> list[_Shuffle] | None:
    """The steps that put the elements in their order in memory; None if tiles add padding."""
    steps = [_major_to_minor(shape)]
    for tile in shape.tiles if tiled else ():
        dims = steps[-1].result
        dims = (1,) * (len(tile) - len(dims)) + dims
        outer = len(dims) - len(tile)
        cuts = list(zip(dims[outer:], tile, strict=True))
        if any(not size or extent % size for extent, size in cuts):
            return None
        split = dims[:outer] + tuple(n for extent, size in cuts for n in (extent // size, size))
        order = (*range(outer), *range(outer, len(split), 2), *range(outer + 1, len(split), 2))
        steps.append(_Shuffle(split, order))
    return steps


def _can_reinterpret(source: Shape, target: Shape) -> bool:
    old, new = source.tensor.dtype, target.tensor.dtype
    if old is new:
        return source.tensor.size == target.tensor.size
    if "complex" in (old.kind, new.kind):
        return source.tensor.size > 0 and min(_stored(old).bits, _stored(new).bits) >= 8
    if _stored(old).bits == _stored(new).bits:
        return source.tensor.size == target.tensor.size
    # Numbers under 8 bits take a byte each unless the layout packs them.
    return source.tensor.size * _stored(old).bits == target.tensor.size * _stored(new).bits and all(
        bits >= 8 or (8 % bits == 0 and f"E({bits})" in shape.layout_details)
        for shape, bits in ((source, _stored(old).bits), (target, _stored(new).bits))
    )


def _stored(dtype: DType) -> DType:
    return dtypes.U8 if dtype is dtypes.PRED else dtype


def _reinterpreted(builder: Builder, value: Value, dtype: DType) -> Value:
    if value.dtype is dtype:
        return value
    if value.dtype.kind == "complex":
        column = _reshaped(builder, value, (value.tensor.size, 1))
        parts = [builder.emit(part, column) for part in (mhlo.real, mhlo.imag)]
        return _reinterpreted(builder, builder.emit(mhlo.concatenate, *parts, dimension=1), dtype)
    if dtype.kind == "complex":
        floats = _reinterpreted(builder, value, dtype.real)
        flat = _reshaped(builder, floats, (floats.tensor.size,))
        end = flat.tensor.dims
        parts = [
            builder.emit(mhlo.slice_, flat, start_indices=(n,), limit_indices=end, strides=(2,))
            for n in (0, 1)
        ]
        return builder.emit(mhlo.complex_, *parts)
    value = converted(builder, value, _stored(value.dtype))
    old_bits, new_bits = value.dtype.bits, _stored(dtype).bits
    dims = value.tensor.dims
    if old_bits > new_bits:
        dims = (*dims, old_bits // new_bits)
    elif old_bits < new_bits:
        dims = (math.prod(dims) * old_bits // new_bits,)
        value = _reshaped(builder, value, (*dims, new_bits // old_bits))
    value = builder.emit(mhlo.bitcast_convert, value, result=TensorType(dims, _stored(dtype)))
    return converted(builder, value, dtype)


def _reshaped(builder: Builder, value: Value, dims: tuple[int, ...]) -> Value:
    if value.tensor.shape == dims:
        return value
    return builder.emit(mhlo.reshape, value, result=value.tensor.with_shape(dims))


def _shuffled(builder: Builder, value: Value, shuffles: Sequence[_Shuffle]) -> Value:
    for shuffle in shuffles:
        if shuffle.moves_data:
            value = builder.emit(
                mhlo.transpose,
                _reshaped(builder, value, shuffle.dims),
                permutation=shuffle.permutation,
                result=value.tensor.with_shape(shuffle.result),
            )
    return value
