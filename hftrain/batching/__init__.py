"""From a step's examples to its loss: the step plan, prefix packing, attention and the lean head."""
