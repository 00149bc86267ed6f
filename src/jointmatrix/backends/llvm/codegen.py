"""Runs LLVM: IR text to assembly or an object file."""

from __future__ import annotations

import os
import threading
from dataclasses import dataclass
from functools import cache
from typing import Any

import llvmlite

from jointmatrix.backends.llvm.cache import cached

# LLVM's context is shared, and a child of fork must not inherit it half used.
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
            machine = self.target_machine()
            module = self._optimise(text, machine)
            return bytes(
                machine.emit_object(module) if form == "object" else machine.emit_assembly(module).encode()
            )

        def in_turn() -> bytes:
            with LOCK:
                return cached(key, build)  # the thread that had the lock may have built the same code

        return cached(key, in_turn)

    def _optimise(self, text: str, machine: Any) -> Any:
        llvm = binding()
        header = f'target triple = "{self.triple}"\ntarget datalayout = "{machine.target_data}"\n'
        module = llvm.parse_assembly(header + text)
        module.verify()
        tuning = llvm.create_pipeline_tuning_options(speed_level=self.level)
        tuning.loop_vectorization = tuning.slp_vectorization = self.vectorize
        passes = llvm.create_pass_builder(machine, tuning)
        passes.getModulePassManager().run(module, passes)
        return module
