"""Compile schedules to machine code, once for the process, and call them."""

from __future__ import annotations

import ctypes
import hashlib
import struct
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial

import llvmlite.binding as llvm
import msgspec

from collsim.ir import Array
from collsim.kernels.buffer import RowMap
from collsim.kernels.crew import shares
from collsim.kernels.llvm.cache import KernelCache
from collsim.kernels.llvm.loops import write_kernel
from collsim.kernels.llvm.schedule import Schedule, buffers_of, kernel_arguments, schedule
from collsim.kernels.team import Team
from collsim.kernels.work import Action
from collsim.lower.nest import Nest

_Function = Callable[[bytes, bytes], None]
_SIGNATURE = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_char_p)


class _Compiler:
    def __init__(self) -> None:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        cpu, features = llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
        target = llvm.Target.from_triple(llvm.get_process_triple())
        self.machine, linker = (
            target.create_target_machine(cpu, features, opt=2, jit=True) for _ in range(2)
        )
        self.linker = llvm.create_mcjit_compiler(llvm.parse_assembly(""), linker)
        self.host = f"{llvm.llvm_version_info} {target.triple} {cpu} {features}\n"
        self.functions: dict[Schedule, _Function] = {}
        self.linked: set[str] = set()

    def load(self, schedules: Iterable[Schedule], team: Team | None) -> None:
        """The ranks of `team` pass the same schedules, and each compiles its share."""
        wanted = list(dict.fromkeys(schedules))
        texts = {s: write_kernel(s) for s in wanted if s not in self.functions}
        keys = {
            s: "k" + hashlib.sha256((self.host + text).encode()).hexdigest()[:40]
            for s, text in texts.items()
        }
        disk = KernelCache()

        def machine_code(s: Schedule) -> bytes:
            if (code := disk.get(keys[s])) is None:
                module = llvm.parse_assembly(texts[s].replace("@kernel(", f"@{keys[s]}("))
                module.triple = llvm.get_process_triple()
                module.data_layout = str(self.machine.target_data)
                disk.put(keys[s], code := self.machine.emit_object(module))
            return code

        shared: dict[str, bytes] = {}
        if team and team.size > 1:
            mine = {keys[s]: machine_code(s) for s in wanted[team.rank :: team.size] if s in keys}
            for message in team.exchange(msgspec.msgpack.encode(mine)):
                shared |= msgspec.msgpack.decode(message, type=dict[str, bytes])
        for s, key in keys.items():
            if key not in self.linked:
                code = shared.get(key) or machine_code(s)
                self.linker.add_object_file(llvm.ObjectFileRef.from_data(code))
                self.linked.add(key)
        self.linker.finalize_object()
        for s, key in keys.items():
            self.functions[s] = _SIGNATURE(self.linker.get_function_address(key))


@cache
def _compiler() -> _Compiler:
    return _Compiler()


class _Call(partial[None]):
    held: object  # what its addresses point to


class NativeNest:
    def __init__(self, nest: Nest, plan: Schedule, order: list[int]) -> None:
        self.nest, self.plan, self.order = nest, plan, order
        self.function = _compiler().functions[plan]
        arguments = kernel_arguments(nest, plan, order)
        self.arguments = struct.pack(f"{len(arguments)}q", *arguments)
        self.buffers = buffers_of(nest)
        self._pieces: dict[int, list[NativeNest]] = {}

    def pieces(self, most: int) -> list[NativeNest]:
        """Nests that do the same between them, and may run side by side."""
        nest, plan, outermost = self.nest, self.plan, self.order[0]
        if nest.is_scatter or nest.reductions == len(nest.extents):
            return [self]
        if most not in self._pieces:
            runs = shares(nest.extents[outermost], most, 1 if plan.vector else plan.lanes)
            self._pieces[most] = [
                NativeNest(nest.narrowed(outermost, run), plan, self.order) for run in runs
            ]
        return self._pieces[most]

    def __call__(self, arrays: Sequence[Array], tables: Sequence[RowMap], rows: int) -> None:
        """Row r of the work uses row `tables[i].rows[r]` of `arrays[i]`."""
        self.function(self.arguments, self._record(arrays, tables, rows))

    def bound(self, arrays: Sequence[Array], tables: Sequence[RowMap], rows: int) -> Action:
        call = _Call(self.function, self.arguments, self._record(arrays, tables, rows))
        call.held = arrays, tables
        return call

    def _record(self, arrays: Sequence[Array], tables: Sequence[RowMap], rows: int) -> bytes:
        call = [rows]
        for buffer in self.buffers:
            call += id(arrays[buffer]), tables[buffer].address
        return struct.pack(f"{len(call)}q", *call)


def compile_nests(
    nests: Sequence[Nest], team: Team | None = None, *, vectorise: bool = True
) -> list[NativeNest]:
    scheduled = [schedule(nest, vectorise=vectorise) for nest in nests]
    _compiler().load([s for s, _ in scheduled], team)
    return [NativeNest(nest, *planned) for nest, planned in zip(nests, scheduled, strict=True)]


def compile_for_any_extents(typical: Nest) -> Callable[[Nest], NativeNest]:
    """For nests like `typical` but for their extents, and the strides that follow from those."""
    wide, narrow = schedule(typical, may_tile=False), schedule(typical, vectorise=False)
    _compiler().load([wide[0], narrow[0]], None)
    loop, lanes = wide[1][wide[0].vector], wide[0].lanes
    return lambda nest: NativeNest(nest, *(wide if nest.extents[loop] >= lanes else narrow))
