"""The cache formats. csrc/formats has the same ones for the kernels."""
