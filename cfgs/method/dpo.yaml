# @package _global_
method:
  name: dpo
  columns: preferences
  encoder: hftrain.methods.answers.PairEncoder  # In hftrain/data/answers.py; see hftrain/moved.py.
  arguments: hftrain.methods.dpo.DpoArguments
  full_learning_rate: 1e-6
  adapter_learning_rate: 1e-5
trainer:
  _target_: hftrain.methods.dpo.DpoTrainer
