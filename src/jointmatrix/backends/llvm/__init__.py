"""What all back ends that go through LLVM share."""
