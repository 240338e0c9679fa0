# @package _global_
# Answers marked good or bad, on top of a finished SFT run.
#   hftrain recipe=kto_after_sft model.name=runs/sft data.train=feedback.jsonl
defaults:
  - override /method: kto
  - override /peft: lora
data:
  max_length: 2048
  overflow: drop
  eval_fraction: 0.02
train_batch_size: 32
args:
  beta: 0.1
  num_train_epochs: 1
  warmup_steps: 0.1
  per_device_train_batch_size: 4  # The KL term is estimated within one pass.
  per_device_eval_batch_size: 4
  activation_checkpointing: true
