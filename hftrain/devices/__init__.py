"""What depends on the hardware and the engine: the launch, `TrainingArguments`, sharded weights and patches."""
