"""Prints IR as C++, for the CPU and CUDA alike."""
