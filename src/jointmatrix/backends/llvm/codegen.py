"""Runs LLVM: IR text to assembly or an object file."""

from __future__ import annotations

import os
import threading
from dataclasses import dataclass
from functools import cache
from typing import Any

import llvmlite

from jointmatrix.backends.llvm.cache import cached, read

# LLVM has state of its own, and a child of fork must not inherit it half used.
LOCK = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=LOCK.release)


@cache
def binding() -> Any:
    """llvmlite's binding, loaded on first use: cached GPU code runs without it."""
    import llvmlite.binding as llvm

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm


@dataclass(frozen=True)
class Machine:
    """All that decides the code for a module, and so with the module the key of the disk cache."""

    triple: str
    cpu: str
    features: str = ""
    reloc: str = "default"
    codemodel: str = "default"
    vectorize: bool = False
    level: int = 3

    def target_machine(self) -> Any:
        target = binding().Target.from_triple(self.triple)
        return target.create_target_machine(self.cpu, self.features, self.level, self.reloc, self.codemodel)

    def assembly(self, text: str) -> str:
        return self._emit(text, "assembly").decode()

    def object(self, text: str) -> bytes:
        return self._emit(text, "object")

    def _emit(self, text: str, form: str) -> bytes:
        key = f"{llvmlite.__version__} {self} {form}\n{text}"

        def build() -> bytes:
            llvm = binding()
            # A context never forgets a constant, so each module has its own.
            with self.target_machine() as machine, llvm.create_context() as context:
                header = f'target triple = "{self.triple}"\ntarget datalayout = "{machine.target_data}"\n'
                with llvm.parse_assembly(header + text, context) as module:
                    self._optimise(module, machine)
                    if form == "object":
                        return bytes(machine.emit_object(module))
                    return str(machine.emit_assembly(module)).encode()

        if (code := read(key)) is not None:
            return code
        with LOCK:
            return cached(key, build)  # the thread that had the lock may have built the same code

    def _optimise(self, module: Any, machine: Any) -> None:
        llvm = binding()
        module.verify()
        tuning = llvm.create_pipeline_tuning_options(speed_level=self.level)
        tuning.loop_vectorization = tuning.slp_vectorization = self.vectorize
        with llvm.create_pass_builder(machine, tuning) as builder:
            passes = builder.getModulePassManager()
            passes.run(module, builder)
            # llvmlite's `close` misses this method of the second base class, and leaks 100 KB.
            llvm.NewPassManager._dispose(passes)
            passes.detach()
