"""One value on many devices. What is equal on several devices is stored and computed once."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import TypeAlias
from weakref import WeakValueDictionary

import numpy as np
import numpy.typing as npt

from collsim.errors import InputError
from collsim.ir import Array

SAME_SIZES = "a dynamic dimension must have one size on all devices; pad the array, and mask it"


class RowMap:
    """The row that holds each device's value. Equal maps are one object, so they key caches."""

    __slots__ = ("__weakref__", "address", "devices", "is_distinct", "is_uniform", "rows")

    def __init__(self, rows: Array) -> None:
        self.rows = rows
        self.address: int = rows.ctypes.data
        self.devices = len(rows)
        self.is_uniform = not rows.any()
        self.is_distinct = bool((rows == np.arange(len(rows))).all())

    def __repr__(self) -> str:
        return f"RowMap({self.rows.tolist()})"


_INTERNED: WeakValueDictionary[bytes, RowMap] = WeakValueDictionary()


def row_map(rows: npt.ArrayLike) -> RowMap:
    key = np.asarray(rows, np.int64).tobytes()
    found = _INTERNED.get(key)
    if found is None:
        found = _INTERNED[key] = RowMap(np.frombuffer(key, np.int64))
    return found


@lru_cache(maxsize=1024)
def distinct(devices: int) -> RowMap:
    return row_map(np.arange(devices))


@lru_cache(maxsize=1024)
def uniform(devices: int) -> RowMap:
    return row_map(np.zeros(devices))


class Buffer:
    """Device i of a cohort holds `data[map.rows[i]]`. `data` is C-contiguous, shaped
    (rows, *shape), and may have rows that no device uses. A token is an empty pred array. Each
    row of a sparse tensor is one object, a `LevelStorage`.

    Only a kernel that the compiler gave the sole use of a buffer writes to it; to everything
    else a buffer is constant, and may be aliased freely.
    """

    __slots__ = ("data", "map")

    def __init__(self, data: Array, rows: RowMap) -> None:
        self.data = data
        self.map = rows

    @staticmethod
    def per_device(data: Array) -> Buffer:
        return Buffer(np.ascontiguousarray(data), distinct(len(data)))

    @staticmethod
    def replicated(value: npt.ArrayLike, devices: int) -> Buffer:
        return Buffer(np.ascontiguousarray(np.asarray(value)[np.newaxis]), uniform(devices))

    @staticmethod
    def token(devices: int) -> Buffer:
        return Buffer.replicated(np.empty(0, np.bool_), devices)

    @property
    def shape(self) -> tuple[int, ...]:
        if self.data.dtype.hasobject and self.map.devices:
            return tuple(self.data[self.map.rows[0]].shape)
        return self.data.shape[1:]

    def expanded(self) -> Array:
        """(devices, *shape), to read: possibly a view, and not always contiguous."""
        return select_rows(self.data, self.map)

    def take(self, positions: Array) -> Buffer:
        """A copy for some of the devices, so that they can go their own way."""
        used, rows = np.unique(self.map.rows[positions], return_inverse=True)
        return Buffer(self.data[used], row_map(rows))


def values_in(array: Array) -> Array:
    """In order. Asked for nothing more, `np.unique` stops to import masked arrays."""
    return np.unique(array, return_counts=True)[0]


def select_rows(data: Array, rows: RowMap) -> Array:
    """`data[rows.rows]`, as a view where that is possible."""
    if rows.is_distinct:
        return data[: rows.devices]
    if rows.is_uniform:
        return np.broadcast_to(data[:1], (rows.devices, *data.shape[1:]))
    return data.take(rows.rows, axis=0)


@lru_cache(maxsize=4096)
def join(maps: tuple[RowMap, ...], devices: int) -> tuple[RowMap, int, tuple[RowMap, ...]]:
    """Group the devices that agree in every map, since a pure op gives them one result.

    Returns the result's map, its number of rows, and for each operand the row that each result
    row is computed from.
    """
    classes = np.zeros(devices, np.int64)
    for rows in set(maps):
        classes = np.unique(classes * (rows.rows.max() + 1) + rows.rows, return_inverse=True)[1]
    _, first = np.unique(classes, return_index=True)
    leaders = np.sort(first)
    result = row_map(np.searchsorted(leaders, first)[classes])
    return result, len(leaders), tuple(row_map(rows.rows[leaders]) for rows in maps)


def merge(parts: Sequence[tuple[Array, Buffer]], devices: int) -> Buffer:
    """Undo `take`: each part is the positions of some devices, and their buffer."""
    rows = np.empty(devices, np.int64)
    stored = 0
    for positions, part in parts:
        if part.shape != parts[0][1].shape:
            shapes = f"{list(parts[0][1].shape)} and {list(part.shape)}"
            raise InputError(
                f"a value has different shapes on two devices: {shapes}", notes=[SAME_SIZES]
            )
        rows[positions] = part.map.rows + stored
        stored += len(part.data)
    return Buffer(np.concatenate([part.data for _, part in parts]), row_map(rows))


# Operands and the number of devices, to results.
Kernel: TypeAlias = Callable[[Sequence[Buffer], int], Sequence[Buffer]]
# A nest on either engine: arrays, their tables of rows, and the number of rows to compute.
Loops: TypeAlias = Callable[[Sequence[Array], Sequence[RowMap], int], None]
