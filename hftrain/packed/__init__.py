"""The fast pass of a causal model: prefix trees, their attention, the lean head, and the probe that checks them."""
