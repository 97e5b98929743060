"""Commands for those who develop jaxscan. They are not installed with it."""
