# @package _global_
method:
  name: kto
  columns: verdicts
  encoder: hftrain.methods.kto.KtoEncoder
  arguments: hftrain.methods.kto.KtoArguments
  full_learning_rate: 1e-6
  adapter_learning_rate: 1e-5
trainer:
  _target_: hftrain.methods.kto.KtoTrainer
