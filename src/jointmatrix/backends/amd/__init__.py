"""AMD's CDNA and RDNA chips: lowering to MFMA and WMMA, code objects, and the HIP runtime."""
