"""AMD GPUs without a card: a stand-in for the HIP library that runs each kernel's LLVM IR lane by lane."""
