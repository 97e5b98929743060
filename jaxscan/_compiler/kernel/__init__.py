"""Kernel IR: loop nests over arrays in a kernel's own memory, and their builder."""
