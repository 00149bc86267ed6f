"""AMD's CDNA chips: lowering to MFMA, code objects, and the HIP runtime."""
