"""A compiler from PyTensor graphs with known shapes to fused, vectorized loops in LLVM IR."""
