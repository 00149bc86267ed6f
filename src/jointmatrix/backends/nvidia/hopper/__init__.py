"""Hopper's asynchronous copies and products, for the library's own kernels."""
