# @package _global_
# Adapt a masked language model to a corpus.
#   hftrain recipe=mlm_u_bert data.train=texts.jsonl
defaults:
  - override /method: mlm_u
model:
  name: google-bert/bert-base-uncased
data:
  max_length: 256
  eval_fraction: 0.02
train_batch_size: 64
args:
  learning_rate: 1e-4
  weight_decay: 1e-4
  lr_scheduler_type: cosine
  warmup_steps: 0.05
  num_train_epochs: 3
