# @package _global_
# A small chat model learns to answer with one of 77 intent names, from 10 examples of each.
#   hftrain recipe=banking77_sft data.train=few_shot/train.jsonl data.eval=few_shot/dev.jsonl
defaults:
  - override /peft: lora
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  system: Name the banking intent of the message.
  columns:
    prompt: text
    completion: category
train_batch_size: 12
args:
  learning_rate: 1.5e-3
  num_train_epochs: 4
  warmup_steps: 0.05
  logging_steps: 20
  eval_steps: 130
  eval_on_start: false
evaluation:
  metrics: [exact_match, stop_rate]
  max_new_tokens: 20
  batch_size: 96
