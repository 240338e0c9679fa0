"""Find, load and adapt the model."""
