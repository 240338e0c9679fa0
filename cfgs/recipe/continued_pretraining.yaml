# @package _global_
# A base model on a corpus that is read as it is needed.
#   hftrain recipe=continued_pretraining 'data.train=corpus/*.jsonl'
model:
  name: HuggingFaceTB/SmolLM2-1.7B
data:
  streaming: true
  max_length: 2048
  overflow: split
train_batch_size: 256
args:
  max_steps: 2000
  learning_rate: 5e-5
  lr_scheduler_type: cosine
  warmup_steps: 0.02
  weight_decay: 0.1
  adam_beta2: 0.95
  activation_checkpointing: true
