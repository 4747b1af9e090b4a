"""How every native kernel is called.

    void kernel(i64 *arguments, Call *call)

`arguments` are extents and strides. `call` holds the number of rows to compute and then, for each
buffer, its NumPy array object and its table of rows. The loop over rows, which are devices, is
added here, so no op needs a rule for it.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from collsim.kernels.llvm.writer import Reg, Writer

# NumPy's C interface fixes where an array object keeps its data and its strides.
_ARRAY_DATA = object.__basicsize__
_ARRAY_STRIDES = _ARRAY_DATA + 24


def module_of(w: Writer) -> str:
    """The LLVM module, whose one function is named `@kernel`."""
    head = "define void @kernel(ptr noalias %arguments, ptr noalias %call) #0 {\nentry:"
    tail = 'attributes #0 = { nounwind "min-legal-vector-width"="512" }'
    return "\n".join([*w.globals, head, *w.lines, "  ret void", "}", tail])


def argument(w: Writer, position: int) -> Reg:
    return _field(w, Reg("%arguments", "ptr"), 8 * position, "i64")


@contextmanager
def each_row(w: Writer, buffers: int) -> Iterator[list[Reg]]:
    """Gives where the row starts in each buffer."""
    call = Reg("%call", "ptr")
    with w.counting(_field(w, call, 0, "i64")) as row:
        starts = []
        for buffer in range(buffers):
            array, table = (_field(w, call, 8 + 16 * buffer + at, "ptr") for at in (0, 8))
            row_bytes = w.load(_field(w, array, _ARRAY_STRIDES, "ptr"), "i64")
            skipped = w.binary("mul", w.load(w.offset(table, "i64", row), "i64"), row_bytes)
            starts.append(w.offset(_field(w, array, _ARRAY_DATA, "ptr"), "i8", skipped))
        yield starts


def _field(w: Writer, record: Reg, byte: int, element: str) -> Reg:
    return w.load(w.offset(record, "i8", byte), element)
