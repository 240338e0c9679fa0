"""The fast pass of a causal model. Read `layouts` first: it defines items, targets, rows, branches and trunks."""
