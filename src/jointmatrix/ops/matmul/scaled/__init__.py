"""Products of 8-bit floats and of `Quantized` matrices: one work-group kernel for every target."""
