# @package _global_
method:
  name: reward
  columns: preferences
  model: sequence_classification
  encoder: hftrain.methods.reward.RewardEncoder
  arguments: hftrain.methods.reward.RewardArguments
  full_learning_rate: 1e-5
  adapter_learning_rate: 1e-4
trainer:
  _target_: hftrain.methods.reward.RewardTrainer
