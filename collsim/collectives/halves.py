"""Reduce a large array between just two ranks: each combines its own share, once.

There is no algorithm to choose here, so the bits are the library's. But a library goes through
buffers of its own, and MPICH takes three to four times as long.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from collsim.collectives.wire import Reducer, Wire
from collsim.ir import Array

_LEAST_BYTES = 64 << 10


class _Share(NamedTuple):
    in_order: tuple[Array, Array]  # what the two ranks have for it
    result: Array
    other: int
    theirs: Array | None  # in an all-reduce, where the other rank's result goes


class Halves:
    """Starts reductions as a `Circle` does, and leaves those that it does not suit to one."""

    def __init__(self, wire: Wire, rank: int, reducer: Reducer) -> None:
        self.wire = wire
        self.rank = rank
        self.reducer = reducer
        self._shares: list[_Share] = []

    def all_reduce(self, ranks: tuple[int, ...], source: Array | None, target: Array) -> None:
        if not self.suits(ranks, target):
            self.wire.circle(ranks).all_reduce(source, target, self.reducer)
            return
        own, theirs = self._cut(ranks, target, target.size // 2)
        arriving = own if source is not None else self.wire.work.empty(own.shape, own.dtype)
        source = target if source is None else source
        self._swap(ranks, self._cut(ranks, source, target.size // 2), arriving, own, theirs)

    def reduce_scatter(
        self, ranks: tuple[int, ...], source: Array, target: Array, counts: Sequence[int]
    ) -> None:
        if self.suits(ranks, source):
            own = target.reshape(-1)
            self._swap(ranks, self._cut(ranks, source, counts[0]), own, own, None)
        else:
            self.wire.circle(ranks).reduce_scatter(source, target, counts, self.reducer)

    def finish(self) -> None:
        """Also all else that was started on the wire."""
        wire = self.wire
        wire.wait()
        for in_order, result, other, theirs in self._shares:
            self.reducer.combine(*in_order, result, wire.work)
            if theirs is not None:
                wire.receive(theirs, other)
                wire.send(result, other)
        wire.wait()

    def suits(self, ranks: tuple[int, ...], whole: Array) -> bool:
        return len(ranks) == 2 and whole.nbytes >= _LEAST_BYTES and bool(self.reducer.known)

    def _cut(self, ranks: tuple[int, ...], array: Array, at: int) -> tuple[Array, Array]:
        """This rank's share, and the other's."""
        flat = array.reshape(-1)
        return (flat[:at], flat[at:]) if self.rank == ranks[0] else (flat[at:], flat[:at])

    def _swap(
        self,
        ranks: tuple[int, ...],
        shares: tuple[Array, Array],
        arriving: Array,
        result: Array,
        theirs: Array | None,
    ) -> None:
        (kept, given), is_first = shares, self.rank == ranks[0]
        self.wire.receive(arriving, other := ranks[is_first])
        self.wire.send(given, other)
        in_order = (kept, arriving) if is_first else (arriving, kept)
        self._shares.append(_Share(in_order, result, other, theirs))
