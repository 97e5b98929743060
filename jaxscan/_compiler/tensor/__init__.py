"""Tensor IR: equations on whole arrays, imported from a jaxpr, and their batch axes."""
