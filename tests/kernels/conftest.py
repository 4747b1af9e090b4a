import ctypes
import mmap

import numpy as np
import pytest

from collsim import host
from collsim.kernels.llvm.native import Native

LIBC = ctypes.CDLL(None)
GUARD = 1 << 26  # bytes that may not be touched, on either side


def between_guards(array, at_end):
    """A copy whose first or last byte is next to memory that it is fatal to touch."""
    pages = -(-max(array.nbytes, 1) // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = mmap.mmap(-1, pages + 2 * GUARD, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    for start in (address, address + GUARD + pages):
        assert LIBC.mprotect(ctypes.c_void_p(start), ctypes.c_size_t(GUARD), 0) == 0
    offset = GUARD + (pages - array.nbytes) * at_end
    copy = np.ndarray(array.shape, array.dtype, memory, offset)
    copy[...] = array
    return copy


@pytest.fixture(params=[False, True], ids=["guard before", "guard after"])
def guarded(request, monkeypatch):
    """Every native kernel runs on guarded copies of its buffers."""
    call, calls = Native.__call__, []

    def guarded_call(self, arrays, tables, rows):
        copies = [between_guards(array, request.param) for array in arrays]
        call(self, copies, tables, rows)
        calls.append(self)
        for array, copy in zip(arrays, copies, strict=True):
            if array.tobytes() != copy.tobytes():
                array[...] = copy

    monkeypatch.setattr(Native, "__call__", guarded_call)
    monkeypatch.setattr(host, "thread_count", lambda cores: 1)  # threads make bound calls
    yield
    assert calls
