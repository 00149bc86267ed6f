"""`jm.conv2d`, as a product whose rows are output pixels and whose K axis runs through (r, s, c)."""
