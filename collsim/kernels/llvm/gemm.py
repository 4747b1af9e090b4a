"""Write the function for a tiled matrix product.

The last tile in each direction goes back to end at the extent, and repeats some elements. A packed
operand is a panel for each tile, with all of one step of K side by side.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from collsim.kernels.llvm import frame
from collsim.kernels.llvm.tiles import transposed
from collsim.kernels.llvm.tiling import (
    LEFT,
    PACKED_BYTES,
    RESULT,
    RIGHT,
    SQUARE,
    K,
    M,
    N,
    Packing,
    Tiling,
)
from collsim.kernels.llvm.writer import Reg, Writer, constant, integers

_LINE_BYTES, _STEPS_AHEAD = 64, 8  # the CPU does not foresee reads that are far apart
_NULL = Reg("null", "ptr")
_ACROSS = M, N  # the loop that each operand has besides K


class _Run(NamedTuple):
    """A block's part of a loop."""

    first: Reg
    length: Reg


class _Place(NamedTuple):
    """A tile's part of a loop."""

    first: Reg
    in_block: Reg  # where it would start if it did not go back
    repeated: Reg


class _Panel(NamedTuple):
    """What a tile reads of an operand."""

    start: Reg
    across: Reg | int
    down: Reg | int  # the stride along K


def write_product(tiles: Tiling) -> str:
    w = Writer()
    _Product(w, tiles).write()
    return frame.module_of(w)


class _Product:
    def __init__(self, w: Writer, tiles: Tiling) -> None:
        self.w = w
        self.tiles = tiles
        self.sides = {M: tiles.height, N: tiles.width}
        loops = tiles.batch_loops + 3
        numbers = iter([frame.argument(w, at) for at in range(4 * loops + 6)])
        self.extents = [next(numbers) for _ in range(loops)]
        placed = [[next(numbers) for _ in range(loops + 1)] for _ in range(3)]
        self.offsets, self.strides = [own[0] for own in placed], [own[1:] for own in placed]
        self.block = list(numbers)
        self.packed = [w.emit(f"alloca [{size} x i8], align 64", "ptr") for size in PACKED_BYTES]
        self.packed_from = [w.emit("alloca ptr", "ptr") for _ in PACKED_BYTES]
        for source in self.packed_from:
            w.store(_NULL, source)

    def at(self, pointer: Reg, steps: Reg | int, stride: Reg | int = 1) -> Reg:
        steps = constant(steps, "i64") if isinstance(steps, int) else steps
        return self.w.offset(pointer, self.tiles.element, self.w.binary("mul", steps, stride))

    @contextmanager
    def blocks(self, loop: int) -> Iterator[_Run]:
        w, extent, most = self.w, self.extents[loop], self.block[loop]
        with w.counting(extent, most) as first:
            yield _Run(first, w.intrinsic("smin", w.binary("sub", extent, first), most))

    @contextmanager
    def places(self, loop: int, run: _Run) -> Iterator[_Place]:
        w, side = self.w, self.sides[loop]
        with w.counting(run.length, side) as in_block:
            wanted = w.binary("add", run.first, in_block)
            first = w.intrinsic("smin", wanted, w.binary("sub", self.extents[loop], side))
            yield _Place(first, in_block, w.binary("sub", wanted, first))

    def write(self) -> None:
        with frame.each_row(self.w, 3) as starts:
            self.batches(0, list(map(self.at, starts, self.offsets)))

    def batches(self, loop: int, matrices: list[Reg]) -> None:
        if loop == self.tiles.batch_loops:
            self.multiply(*matrices)
            return
        with self.w.counting(self.extents[loop]) as index:
            pairs = zip(matrices, self.strides, strict=True)
            self.batches(loop + 1, [self.at(matrix, index, own[loop]) for matrix, own in pairs])

    def multiply(self, left: Reg, right: Reg, result: Reg) -> None:
        with self.blocks(N) as columns, self.blocks(K) as depth:
            left = self.at(left, depth.first, self.strides[LEFT][K])
            right = self.at(right, depth.first, self.strides[RIGHT][K])
            self.pack(RIGHT, right, columns, depth.length)
            with self.blocks(M) as rows:
                self.pack(LEFT, left, rows, depth.length)
                with self.places(M, rows) as row, self.places(N, columns) as column:
                    factors = self.panel(LEFT, left, row, depth.length)
                    vectors = self.panel(RIGHT, right, column, depth.length)
                    totals = self.tile(factors, vectors, depth.length)
                    self.store(totals, result, row, column, depth.first)

    def panel(self, operand: int, matrix: Reg, place: _Place, depth: Reg) -> _Panel:
        loop, strides = _ACROSS[operand], self.strides[operand]
        if self.tiles.packings[operand] is Packing.NONE:
            return _Panel(self.at(matrix, place.first, strides[loop]), strides[loop], strides[K])
        return _Panel(self.at(self.packed[operand], place.in_block, depth), 1, self.sides[loop])

    def pack(self, operand: int, matrix: Reg, run: _Run, depth: Reg) -> None:
        """Devices that share a weight of one block pack it only once."""
        if (packing := self.tiles.packings[operand]) is Packing.NONE:
            return
        w, loop, noted = self.w, _ACROSS[operand], self.packed_from[operand]
        with w.only_if(w.emit(f"icmp ne {matrix}, {w.load(noted, 'ptr').name}", "i1")):
            is_wide = w.compare("eq", run.length, self.extents[loop])
            is_whole = w.binary("and", is_wide, w.compare("eq", depth, self.extents[K]))
            w.store(w.select(is_whole, matrix, _NULL), noted)
            (self.copy if packing is Packing.COPIED else self.turn)(operand, matrix, run, depth)

    def copy(self, operand: int, matrix: Reg, run: _Run, depth: Reg) -> None:
        w, loop = self.w, _ACROSS[operand]
        with w.counting(depth) as k, self.places(loop, run) as place:
            source = self.at(self.at(matrix, k, self.strides[operand][K]), place.first)
            panel = self.panel(operand, matrix, place, depth)
            later = self.at(source, _STEPS_AHEAD, self.strides[operand][K])
            for at in range(0, self.sides[loop], _LINE_BYTES // self.tiles.itemsize):
                w.prefetch(self.at(later, at))
            line = w.load(source, self.tiles.element, self.sides[loop])
            w.store(line, self.at(panel.start, k, panel.down))

    def turn(self, operand: int, matrix: Reg, run: _Run, depth: Reg) -> None:
        w, width, across = self.w, self.tiles.width, self.strides[operand][N]
        side = min(SQUARE, width)
        with self.places(N, run) as place, w.counting(constant(width, "i64"), side) as column:
            first = self.at(matrix, w.binary("add", place.first, column), across)
            lines = [self.at(first, line, across) for line in range(side)]
            target = self.at(self.panel(operand, matrix, place, depth).start, column)
            with w.counting(depth, side) as counter:
                k = w.intrinsic("smin", counter, w.binary("sub", depth, side))
                for line in lines:
                    w.prefetch(self.at(self.at(line, k), side, across))
                square = [w.load(self.at(line, k), self.tiles.element, side) for line in lines]
                for step, vector in enumerate(transposed(w, square)):
                    w.store(vector, self.at(self.at(target, k, width), step * width))

    def tile(self, left: _Panel, right: _Panel, depth: Reg) -> list[Reg]:
        """The sums, row by row."""
        w, tiles = self.w, self.tiles
        element, lanes = tiles.element, tiles.lanes
        zeros = [constant(0, element, lanes)] * (tiles.height * tiles.vectors)
        loop = w.open_loop([constant(0, "i64"), *zeros])
        k, *sums = loop.values
        column, line = self.at(left.start, k, left.down), self.at(right.start, k, right.down)
        vectors = [w.load(self.at(line, v * lanes), element, lanes) for v in range(tiles.vectors)]
        totals: list[Reg] = []
        for row in range(tiles.height):
            factor = w.splat(w.load(self.at(column, row, left.across), element), lanes)
            for vector in vectors:
                totals.append(w.intrinsic("fmuladd", factor, vector, sums[len(totals)]))
        following = w.binary("add nuw nsw", k, 1)
        w.close_loop(loop, [following, *totals], w.compare("slt", following, depth))
        return totals

    def store(self, totals: list[Reg], result: Reg, row: _Place, column: _Place, k: Reg) -> None:
        w, tiles, down = self.w, self.tiles, self.strides[RESULT][M]
        corner = self.at(self.at(result, row.first, down), column.first)
        spots = [divmod(number, tiles.vectors) for number in range(len(totals))]
        targets = [self.at(self.at(corner, i, down), v * tiles.lanes) for i, v in spots]
        # Repeated columns may belong to the block before, whose sums are complete.
        has_old = w.binary("or", k, column.repeated) if tiles.accumulates else constant(0, "i64")
        with w.only_if(w.compare("eq", has_old, 0)):
            for total, target in zip(totals, targets, strict=True):
                w.store(total, target)
        if not tiles.accumulates:
            return
        with w.only_if(w.compare("ne", has_old, 0)):
            is_first = w.splat(w.compare("eq", k, 0), tiles.lanes)
            skipped = w.splat(w.resize(column.repeated, "i32"), tiles.lanes)
            for total, target, (i, v) in zip(totals, targets, spots, strict=True):
                lanes = integers(range(v * tiles.lanes, (v + 1) * tiles.lanes), "i32")
                with w.only_if(w.compare("sle", row.repeated, i)):
                    old = w.load(target, tiles.element, tiles.lanes)
                    new = w.select(is_first, total, w.binary("fadd", old, total))
                    w.store(w.select(w.compare("sle", skipped, lanes), new, old), target)
