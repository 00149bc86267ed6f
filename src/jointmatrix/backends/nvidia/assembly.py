"""Pieces of inline PTX."""

from jointmatrix.backends.llvm.builder import Val
from jointmatrix.backends.simt.shared import SHARED_POINTER


def registers(first: int, count: int) -> str:
    return "{" + ", ".join(f"${first + i}" for i in range(count)) + "}"


def state_space(address: Val) -> str:
    return "shared" if address.type == SHARED_POINTER else "global"


def elected(text: str) -> str:
    """One lane runs `text`. It is the same lane each time, which bulk groups rely on."""
    guarded = " ".join(f"@p {statement.strip()};" for statement in text.split(";")[:-1])
    return f"{{ .reg .pred p; elect.sync _|p, 0xffffffff; {guarded} }}"
