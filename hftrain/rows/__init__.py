"""From a row to a `Record`: which column plays which part, and what is left over. Nothing here imports torch."""
