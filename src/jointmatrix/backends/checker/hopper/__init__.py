"""Hopper's operations, as `backends/nvidia/hopper/language.py` specifies them."""

from jointmatrix.backends.checker.hopper import asynchronous, mbarriers

__all__ = ["asynchronous", "mbarriers"]
