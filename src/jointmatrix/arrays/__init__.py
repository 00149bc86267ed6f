"""Plain descriptions of arrays, and how to read them from each array library."""
