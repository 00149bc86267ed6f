"""Random kernels, and other tests that look for faults."""
