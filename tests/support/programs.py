"""Looks inside compiled programs."""

import re

import jax

import jaxscan


def kernels(function, *args):
    """The operators of the kernel calls in the compiled program, sorted."""
    text = jax.jit(function).lower(*args).compile().as_text()
    calls = [line for line in text.splitlines() if 'custom_call_target="jaxscan' in line]
    return sorted(re.search(r'operator = \\?"(\w+)', line)[1] for line in calls)


def temporary_bytes(function, *args):
    """XLA's, and the largest scratch that a CPU kernel allocates for itself."""
    planned = jax.jit(function).lower(*args).compile().memory_analysis().temp_size_in_bytes
    return planned + max(entry.scratch_bytes for entry in jaxscan.explain(function, *args))
