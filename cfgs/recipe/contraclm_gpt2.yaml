# @package _global_
# The published settings for GPT-2 on WikiText-103.
#   hftrain recipe=contraclm_gpt2 data.train=articles.jsonl
defaults:
  - override /method: contraclm
model:
  name: openai-community/gpt2
data:
  max_length: 512
train_batch_size: 512
args:
  learning_rate: 2e-5
  weight_decay: 0.1
  warmup_steps: 500
  num_train_epochs: 12
