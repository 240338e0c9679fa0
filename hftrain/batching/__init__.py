"""Which examples make up a step, and how a Trainer spreads them over ranks and passes."""
