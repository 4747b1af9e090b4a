"""The threads of a rank that has cores to spare. They take parts that share no result, so the
bits are those of one thread."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import lru_cache
from itertools import pairwise
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from collsim.kernels.buffer import RowMap, row_map
from collsim.kernels.work import Action

if TYPE_CHECKING:
    from concurrent.futures import ThreadPoolExecutor

T = TypeVar("T")
_SECONDS_PER_PART = 150e-6  # waking a thread takes about a third of that


class Crew:
    def __init__(self, size: int = 1) -> None:
        self.size = size
        self._threads: ThreadPoolExecutor | None = None
        self._duties = ExitStack()

    def parts_for(self, seconds: float) -> int:
        """How many threads are worth waking for work that is estimated at so long."""
        return min(self.size, max(int(seconds / _SECONDS_PER_PART), 1))

    def parts_by_rows(self, rows: int, row_seconds: float) -> int:
        """1 if the rows would not keep them evenly busy, and BLAS's own threads may do better."""
        parts = self.parts_for(rows * row_seconds)
        return parts if not rows % parts or rows > 3 * parts else 1

    def run(self, parts: Sequence[Sequence[Action]]) -> None:
        """Each part's actions in order, and the parts side by side."""
        threads = self._threads or self._gather()
        futures = [threads.submit(_in_order, part) for part in parts[1:]]
        _in_order(parts[0])
        for future in futures:
            future.result()

    def lend_to_blas(self, function: Callable[..., T], *arguments: object) -> T:
        """For a long call that is not cut into parts."""
        if self._threads is None:
            return function(*arguments)
        with self._blas.limit(limits=self.size):
            return function(*arguments)

    def dismiss(self) -> None:
        self._threads = None
        self._duties.close()

    def _gather(self) -> ThreadPoolExecutor:
        """From now on BLAS has one thread: the others would spin on our cores after each call."""
        from concurrent.futures import ThreadPoolExecutor

        from threadpoolctl import ThreadpoolController

        self._blas = ThreadpoolController().select(user_api="blas")
        self._duties.enter_context(self._blas.limit(limits=1))
        self._threads = ThreadPoolExecutor(self.size - 1, "collsim", _ignore_float_errors)
        self._duties.callback(self._threads.shutdown, wait=False)
        return self._threads


def _ignore_float_errors() -> None:
    np.seterr(all="ignore")


def _in_order(actions: Sequence[Action]) -> None:
    for action in actions:
        action()


def shares(count: int, parts: int, unit: int = 1) -> list[slice]:
    """At most `parts` even runs. Each starts at a multiple of `unit`, and is at least that long."""
    parts = max(min(parts, count // unit), 1)
    starts = [count // unit * part // parts * unit for part in range(parts)]
    return [slice(*ends) for ends in pairwise([*starts, count])]


@lru_cache(maxsize=4096)
def shared_tables(tables: tuple[RowMap, ...], parts: int) -> list[tuple[RowMap, ...]]:
    """The same rows of each table, for each part."""
    runs = shares(tables[0].devices, parts)
    return [tuple(row_map(table.rows[run]) for table in tables) for run in runs]
