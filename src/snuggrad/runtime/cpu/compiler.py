"""Compiles LLVM IR for this processor, and links the result into the process."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import llvmlite.binding as llvm

from snuggrad.core.errors import CompileError
from snuggrad.core.forks import free_in_child
from snuggrad.core.operators import C_FUNCTIONS
from snuggrad.core.system import HAS_JITLINK, c_symbols, release_library_pages

LLVM_LOCK = free_in_child(llvm.ffi.lib._lock._lock)  # llvmlite holds it during each of its calls
LINKS_PER_LINKER = 64  # a linker keeps 9 kB of each library, until all of its libraries are gone
_C_NAMES = [op.value + suffix for op in C_FUNCTIONS for suffix in ("", "f")]


@dataclass(frozen=True)
class Linked:
    """Machine code, which stays in memory for as long as this object does."""

    addresses: tuple[int, ...]
    library: Any


@dataclass(frozen=True)
class Processor:
    """In LLVM's words."""

    triple: str
    name: str
    features: str  # such as `+avx,-fma`


def this_processor() -> Processor:
    features = llvm.get_host_cpu_features().flatten()
    return Processor(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)


def _new_linker() -> Any:
    return llvm.create_lljit_compiler(use_jit_link=HAS_JITLINK, suppress_errors=True)


def _parsed(text: str, context: Any) -> Any:
    try:
        module = llvm.parse_assembly(text, context)
        module.verify()
    except RuntimeError as error:
        raise CompileError(f"LLVM refused a kernel: {error}\n{text}") from None
    return module


class Compiler:
    def __init__(self, processor: Processor | None = None) -> None:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        if processor:  # which may be of another architecture
            llvm.initialize_all_targets()
            llvm.initialize_all_asmprinters()
        self.processor = processor = processor or this_processor()
        self.identity = f"LLVM {llvm.llvm_version_info} {processor}"
        # Windows has LLVM's older linker, which may put sections over 2 GB apart, and then aborts
        # on a COFF object. With "jitdefault", objects are ELF and addresses take 64 bits.
        is_windows = "windows" in processor.triple
        reloc, model = ("static", "jitdefault") if is_windows else ("pic", "small")
        self._machine = llvm.Target.from_triple(processor.triple).create_target_machine(
            cpu=processor.name, features=processor.features, opt=2, reloc=reloc, codemodel=model
        )
        self._linker, self._symbols = _new_linker(), c_symbols(_C_NAMES)
        self._numbers = itertools.count(1)
        self._is_resident = True

    def release_pages(self) -> None:
        """LLVM's own code takes 35 to 60 MB of resident memory once it has run."""
        if self._is_resident:
            self._is_resident = False
            release_library_pages("libllvmlite")

    def compile(self, *texts: str) -> bytes:
        """One object file for all these modules."""
        return bytes(self._emit(texts, self._machine.emit_object))

    def assembly(self, text: str) -> str:
        return str(self._emit([text], self._machine.emit_assembly))

    def _emit(self, texts: Sequence[str], emit: Callable[[Any], Any]) -> Any:
        self._is_resident = True
        # The generators have chosen the vectors and the unrolling already.
        options = llvm.create_pipeline_tuning_options(speed_level=2)
        options.loop_vectorization = options.slp_vectorization = False
        options.loop_unrolling = options.loop_interleaving = False
        with llvm.create_context() as context:
            module = _parsed(texts[0], context)
            for text in texts[1:]:
                module.link_in(_parsed(text, context))
            module.triple, module.data_layout = self._machine.triple, str(self._machine.target_data)
            with module, llvm.create_pass_builder(self._machine, options) as passes:
                pipeline = passes.getModulePassManager()
                try:
                    pipeline.run(module, passes)
                finally:  # its own `close` frees nothing, as it inherits an empty `_dispose` first
                    llvm.NewPassManager._dispose(pipeline)
                    pipeline.detach()
                return emit(module)

    def link(self, binary: bytes, *names: str) -> Linked:
        self._is_resident = True
        builder = llvm.JITLibraryBuilder().add_object_img(binary).add_current_process()
        for name, address in self._symbols.items():
            builder.import_symbol(name, address)
        for name in names:
            builder.export_symbol(name)
        if (number := next(self._numbers)) % LINKS_PER_LINKER == 0:
            self._linker = _new_linker()  # each library keeps its own linker alive
        try:
            library = builder.link(self._linker, f"library{number}")
        except RuntimeError as error:
            raise CompileError(f"{names[0]} cannot be linked on this processor: {error}") from None
        return Linked(tuple(library[name] for name in names), library)
