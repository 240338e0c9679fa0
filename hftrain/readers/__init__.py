"""From a file's bytes to its rows, with every value as it was written. Nothing here imports torch."""
