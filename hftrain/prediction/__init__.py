"""Use a saved model: on a file of rows, or in a conversation."""
