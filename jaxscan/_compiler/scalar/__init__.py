"""Scalar expressions, with their types, constant folding, intervals and costs."""
