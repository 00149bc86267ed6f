"""The kernels of `conv2d`, in the public language."""
