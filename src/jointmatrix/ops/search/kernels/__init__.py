"""The kernels of search, in the public language."""
