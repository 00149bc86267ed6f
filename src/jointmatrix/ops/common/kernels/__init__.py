"""Kernels, and parts of kernels, that several ops share."""
