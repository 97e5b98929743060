"""Passes that analyse or rewrite tensor IR."""
