"""Times jaxscan beside its peers. Run `python -m benchmarks` from the checkout."""
