# @package _global_
# A scoring head on a finished SFT run.
#   hftrain recipe=reward_model model.name=runs/sft data.train=pairs.jsonl
defaults:
  - override /method: reward
  - override /peft: lora
data:
  max_length: 2048
  overflow: drop
  eval_fraction: 0.05
train_batch_size: 32
args:
  num_train_epochs: 1
  warmup_steps: 0.05
  center_rewards_coefficient: 0.01
  per_device_train_batch_size: 2
  per_device_eval_batch_size: 2
  activation_checkpointing: true
