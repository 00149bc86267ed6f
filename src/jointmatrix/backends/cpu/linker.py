"""Links compiled code into this process, and unloads it when nothing can call it."""

from __future__ import annotations

import sys
import weakref
from collections import deque
from functools import lru_cache
from itertools import count
from typing import Any

from jointmatrix.backends.llvm.codegen import LOCK, binding
from jointmatrix.errors import DeviceError

# A linker remembers each library that it ever had, so it is replaced, and ends with the last of its own.
_LIBRARIES_PER_LINKER = 64
_library_numbers = count()
# A finaliser may run inside a call to LLVM, so it only leaves its library here for the next `link`.
_unused: deque[tuple[Any, Any]] = deque()


@lru_cache(maxsize=1)
def _linker(generation: int) -> Any:
    """ORC reports a missing symbol as an exception, where MCJIT would end the process. JITLink keeps code
    and constants in one mapping, so that 32-bit offsets always reach from one to the other."""
    return binding().create_lljit_compiler(use_jit_link=True, suppress_errors=True)


class Library:
    """Its code stays loaded as long as one of its functions is alive."""

    def __init__(self, linked: Any, linker: Any) -> None:
        self._linked = linked
        # Not at exit, when a daemon thread may still be running the code.
        weakref.finalize(self, _unused.append, (linked, linker)).atexit = False

    def function(self, name: str, prototype: Any) -> Any:
        function = prototype(self._linked[name])
        function.library = self
        return function


def link(binary: bytes, *names: str) -> Library:
    if sys.platform == "win32":
        raise DeviceError(
            "code for the CPU cannot be loaded on Windows, where llvmlite has no JITLink; "
            "run jointmatrix under WSL, the Windows Subsystem for Linux"
        )
    with LOCK:
        while _unused:
            _unload(*_unused.popleft())
        builder = binding().JITLibraryBuilder().add_object_img(binary).add_current_process()
        for name in names:
            builder.export_symbol(name)
        number = next(_library_numbers)
        linker = _linker(number // _LIBRARIES_PER_LINKER)
        return Library(builder.link(linker, f"kernel{number}"), linker)


def _unload(linked: Any, linker: Any) -> None:
    """The linker must outlive this."""
    linked.close()
