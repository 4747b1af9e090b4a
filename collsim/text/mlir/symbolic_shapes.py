"""Attributes by which a function says which of its arguments' extents are equal."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from collsim.errors import Invalid
from collsim.ir import Dynamic, TensorType
from collsim.text.mlir import decoding
from collsim.text.mlir.syntax import StatedType

_NAMES = ("jitrt.symbolic_shape", "rt.symbolic_shape")
_UNKNOWN = (-1, -(1 << 63))


def with_symbols(type_: StatedType, attributes: Mapping[str, Any]) -> StatedType:
    """A negative number is a name for an extent, and any other is the extent itself."""
    name = next((name for name in _NAMES if name in attributes), None)
    if name is None or not isinstance(type_, TensorType):
        return type_
    try:
        numbers = decoding.integers(attributes[name])
    except Invalid as invalid:
        raise invalid.after(f"{name} must be") from None
    if len(numbers) != type_.rank:
        raise Invalid(f"{name} has {len(numbers)} extents, but the argument is {type_}")
    shape = (
        replace(dim, symbol=str(number))
        if isinstance(dim, Dynamic) and number not in _UNKNOWN
        else dim
        for dim, number in zip(type_.shape, numbers, strict=True)
    )
    return replace(type_, shape=tuple(shape))
