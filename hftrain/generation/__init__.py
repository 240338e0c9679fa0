"""The one engine that generates text, for chat, evaluation and prediction."""
