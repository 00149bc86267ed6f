"""The state that pickles of `Packed`, `Sparse` and `Quantized` hold. Every later release must read it."""

from __future__ import annotations

from typing import Any

from jointmatrix.arrays.libraries import as_view
from jointmatrix.runtime.array import Array, to_device

VERSION = 1


def state(arrays: dict[str, Any], **plain: Any) -> dict[str, Any]:
    """The constructor's arguments. A `jm.Array` is stored as a NumPy array and the name of its device."""
    devices = {name: as_view(x, name).device for name, x in arrays.items() if isinstance(x, Array)}
    fetched = {name: to_device(arrays[name], "cpu") for name in devices}
    return {"version": VERSION, "arguments": arrays | fetched | plain, "devices": devices}


def arguments(state: dict[str, Any], kind: str) -> dict[str, Any]:
    if state.get("version") != VERSION:
        raise ValueError(
            f"this {kind} was pickled in format {state.get('version')}, but this release reads format "
            f"{VERSION}; upgrade jointmatrix"
        )
    stored: dict[str, Any] = state["arguments"]
    return stored | {name: to_device(stored[name], device) for name, device in state["devices"].items()}
