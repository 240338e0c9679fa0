"""Whether a model does its job: its losses and scores on held-out data, beside its base model's."""
