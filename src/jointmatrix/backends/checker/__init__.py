"""The checker: steps through the IR with NumPy, and watches every access."""

from jointmatrix.backends.checker.launch import load

__all__ = ["load"]
