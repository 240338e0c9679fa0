# @package _global_
# Word problems whose answer ends with a number, as in GSM8K.
#   hftrain recipe=grpo_math data.train=problems.jsonl
defaults:
  - override /method: grpo
  - override /peft: lora
model:
  name: Qwen/Qwen2.5-1.5B-Instruct
data:
  system: "Solve the problem step by step. End with a line of the form 'Answer: NUMBER'."
  max_length: 512
trainer:
  rewards:
    answer:
      _target_: hftrain.methods.rewards.final_number
    format:
      _target_: hftrain.methods.rewards.regex
      pattern: 'Answer: -?[\d.,]+\s*$'
      weight: 0.1
train_batch_size: 16  # Prompts, each with args.num_generations completions.
args:
  num_generations: 8
  max_completion_length: 512
  num_train_epochs: 1
  lr_scheduler_type: constant_with_warmup
  warmup_steps: 10
  logging_steps: 1
  activation_checkpointing: true
