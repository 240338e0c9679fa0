# @package _global_
# A small chat model learns one-step word problems from a reward alone, on a CPU.
#   python examples/arithmetic/make_rows.py arithmetic/
#   hftrain recipe=arithmetic_grpo data.train=arithmetic/train.jsonl
defaults:
  - override /method: grpo
  - override /peft: lora
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  system: Answer in one short sentence.
trainer:
  rewards:
    answer:
      _target_: hftrain.methods.rewards.final_number
train_batch_size: 8  # Prompts, each with args.num_generations completions.
args:
  num_generations: 8
  max_completion_length: 32
  max_steps: 30
  learning_rate: 3e-4
  warmup_steps: 3
  logging_steps: 2
