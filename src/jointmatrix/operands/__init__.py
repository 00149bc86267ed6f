"""The array types of the library's own."""
