"""Links compiled code into this process."""

from __future__ import annotations

from functools import cache
from itertools import count
from typing import Any

from jointmatrix.backends.llvm.codegen import LOCK, binding

_library_numbers = count()


@cache
def _linker() -> Any:
    """ORC reports a missing symbol as an exception, where MCJIT would end the process. JITLink keeps code
    and constants in one mapping, so that 32-bit offsets always reach from one to the other."""
    return binding().create_lljit_compiler(use_jit_link=True, suppress_errors=True)


def link(binary: bytes, *names: str) -> list[int]:
    """The addresses of these functions."""
    with LOCK:
        library = binding().JITLibraryBuilder().add_object_img(binary).add_current_process()
        for name in names:
            library.export_symbol(name)
        linked = library.link(_linker(), f"kernel{next(_library_numbers)}")
    # The code stays mapped until the process ends, as a daemon thread may be running it even then.
    linked.detach()
    return [linked[name] for name in names]
