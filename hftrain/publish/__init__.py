"""From a checkpoint to a model that others can use: final/, its check, its card, the Hub and other formats."""
