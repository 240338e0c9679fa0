"""A run's results for people to look at: its page and its charts. Nothing here imports torch."""
