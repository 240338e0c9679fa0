# @package _global_
# An 8B chat model as QLoRA, on one GPU.
#   hftrain recipe=qlora_8b data.train=chats.jsonl
defaults:
  - override /peft: qlora
model:
  name: Qwen/Qwen3-8B
data:
  max_length: 2048
  eval_fraction: 0.02
train_batch_size: 16
args:
  learning_rate: 2e-4
  num_train_epochs: 2
  lr_scheduler_type: cosine
  warmup_steps: 0.03
  activation_checkpointing: true
