"""What the functions of `hftrain` do for a Python caller: take its settings, rows and objects, and leave no trace."""
