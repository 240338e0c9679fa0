"""From sources to the examples that a run trains on: the tokenizer, `Encoder`, the cache, mixing and streams."""
