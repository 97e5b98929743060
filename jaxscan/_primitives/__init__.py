"""The JAX primitives behind the public functions.

- base.py has what they share, and taylor.py their rule for `jet`.
- builtin.py has the one for every built-in operator, and builtin_kernels.py calls its kernels.
- associative/ has the one for a user's combine, and generated.py calls its kernels.
- loop/ has the one for a user's step, and layer.py chooses between the forms of a sequence layer.
"""
