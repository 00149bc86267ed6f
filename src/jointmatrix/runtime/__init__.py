"""Launching kernels: where they run, and which compiled code a call needs."""
