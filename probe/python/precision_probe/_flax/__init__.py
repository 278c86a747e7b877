"""All that knows Flax and JAX."""
