"""The exceptions that the library raises beside TypeError and ValueError, and its warning."""

from __future__ import annotations

import linecache
from typing import NamedTuple

_PACKAGE = __file__.removesuffix("errors.py")


class Location(NamedTuple):
    """A line of a kernel, and the call that inlined its function."""

    file: str
    line: int
    caller: Location | None = None

    def of_user(self) -> Location:
        """The innermost line that is not in one of the library's own functions."""
        return self.caller.of_user() if self.caller and self.file.startswith(_PACKAGE) else self

    def __str__(self) -> str:
        source = linecache.getline(self.file, self.line).strip()
        here = f'  File "{self.file}", line {self.line}\n    {source}'
        return here if self.caller is None else f"{self.caller}\n{here}"


class _KernelError(Exception):
    def __init__(self, message: str, location: Location | None = None) -> None:
        super().__init__(message)
        self.location = location

    def __str__(self) -> str:
        return f"{self.args[0]}\n{self.location}" if self.location else str(self.args[0])


class CompileError(_KernelError):
    """A kernel breaks a rule of the language. The message shows the file, line and source."""


class KernelFault(_KernelError):
    """The checker saw an access out of range, a read of unwritten memory, a race or a deadlock."""


class DeviceError(RuntimeError):
    """A GPU or its driver is missing, unsupported or failed."""


class PerformanceWarning(UserWarning):
    """A call is right, but far slower than it need be. The message says what to change."""
