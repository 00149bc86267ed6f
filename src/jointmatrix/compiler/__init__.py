"""The kernel language: Python source to typed IR."""
