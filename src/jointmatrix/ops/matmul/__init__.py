"""The matrix product: arguments, configuration and kernels."""
