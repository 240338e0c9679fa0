# @package _global_
# 77 banking intents with a 109M-parameter encoder, on a CPU.
#   hftrain recipe=banking77_mpnet data.train=banking77/train.csv
defaults:
  - override /method: classify
model:
  name: sentence-transformers/all-mpnet-base-v2
data:
  columns:
    label: category
train_batch_size: 32
args:
  learning_rate: 5e-5
  num_train_epochs: 3
  weight_decay: 0.01
  logging_steps: 50
