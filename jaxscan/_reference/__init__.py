"""Plain JAX: the engines behind `jaxscan.reference`, and what runs wherever there is no kernel."""
