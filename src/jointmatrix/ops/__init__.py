"""Ready-made operations, written in the kernel language."""
