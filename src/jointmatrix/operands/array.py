"""The former home of `runtime/array.py`."""

from jointmatrix.runtime.array import _on_host, allocator, scratch, to_device

__all__ = ["_on_host", "allocator", "scratch", "to_device"]
