# @package _global_
method:
  name: contraclm
  columns: texts
trainer:
  _target_: hftrain.methods.contraclm.ContraClmTrainer
  token_weight: 1.0  # 0 turns the loss off.
  sequence_weight: 1.0
  temperature: 0.05
  views: two_passes  # Or hidden_dropout, for a model without dropout.
  dropout: 0.1  # For hidden_dropout.
