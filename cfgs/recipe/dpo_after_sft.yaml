# @package _global_
# Preference pairs on top of a finished SFT run, which is also the reference.
#   hftrain recipe=dpo_after_sft model.name=runs/sft data.train=pairs.jsonl
defaults:
  - override /method: dpo
  - override /peft: lora
data:
  max_length: 2048
  overflow: drop
  eval_fraction: 0.02
train_batch_size: 32
args:
  beta: 0.1
  num_train_epochs: 1
  lr_scheduler_type: cosine
  warmup_steps: 0.1
  per_device_train_batch_size: 2
  per_device_eval_batch_size: 2
  activation_checkpointing: true
