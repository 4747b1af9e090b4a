"""MLIR's sparse_tensor dialect, and what the other dialects need to know of encodings."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

import numpy as np
from msgspec.structs import replace

from collsim.dialects import shape, tensor
from collsim.errors import Invalid
from collsim.ir import Op, SparseEncoding, TensorType, Type, op
from collsim.ir.types import types_agree

_AnyType = TypeVar("_AnyType", bound=Type)
READ_ONLY_EXTENTS = (tensor.dim, shape.shape_of)
_FORMATS = ("dense", "batch", "compressed", "loose_compressed", "singleton")
_MOST_ELEMENTS = 2**63 - 1


@op("sparse_tensor.convert")
def convert(operand: TensorType, *, results: Sequence[Type]) -> Sequence[Type]:
    """The same values in another encoding, or in none."""
    if len(results) != 1 or not types_agree(operand, results[0]):
        raise Invalid(f"sparse_tensor.convert may change only the encoding of {operand}")
    return results


def encoding_of(type_: Type) -> SparseEncoding | None:
    return type_.encoding if isinstance(type_, TensorType) else None


def with_encoding(type_: _AnyType, encoding: SparseEncoding | None) -> _AnyType:
    return replace(type_, encoding=encoding) if isinstance(type_, TensorType) else type_


def touches_sparse(op: Op) -> bool:
    """Whether it reads or writes the elements of a sparse tensor, and not just its extents."""
    if op.definition in READ_ONLY_EXTENTS:
        return False
    return any(encoding_of(value.type) for value in (*op.operands, *op.results))


def all_compressed(rank: int) -> SparseEncoding | None:
    """The encoding whose size follows the entries alone, whatever the shape."""
    return SparseEncoding(("compressed",) * rank, tuple(range(rank))) if rank else None


def level_formats(encoding: SparseEncoding) -> list[str]:
    """Each level as dense, compressed or singleton. Entries are always kept sorted and distinct,
    which satisfies every property, such as `nonordered`, that a level may have."""
    plain = {"batch": "dense", "loose_compressed": "compressed"}
    names = (level.partition("(")[0] for level in encoding.levels)
    return [plain.get(name, name) for name in names]


def check_storable(type_: TensorType) -> None:
    if not (encoding := encoding_of(type_)):
        return
    if sorted(encoding.order) != list(range(type_.rank)):
        raise Invalid(f"the sparse encoding must give each dimension of {type_} exactly one level")
    formats = level_formats(encoding)
    for above, level, spelled in zip(["dense", *formats], formats, encoding.levels, strict=False):
        if level not in _FORMATS:
            raise Invalid(
                f"the sparse level format '{spelled}' is not supported",
                f"collsim stores {', '.join(_FORMATS)}",
            )
        if (above, level) == ("dense", "singleton"):
            raise Invalid("a singleton level must follow a compressed or singleton level")
    if np.zeros((), type_.dtype.numpy) != 0:
        raise Invalid(f"{type_.dtype} has no zero, so it cannot be sparse")
    if type_.is_static and type_.size > _MOST_ELEMENTS:
        raise Invalid(f"a sparse tensor must have fewer than 2^63 elements, and {type_} has more")
