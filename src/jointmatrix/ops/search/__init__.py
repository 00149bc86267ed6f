"""Exact search over rows of bits: `jm.pairwise` and `jm.nearest`."""
