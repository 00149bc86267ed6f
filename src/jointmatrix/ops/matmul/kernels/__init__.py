"""The kernels that `matmul` runs beside its product, or in its place."""
