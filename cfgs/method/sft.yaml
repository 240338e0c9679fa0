# @package _global_
method:
  name: sft
trainer:
  _target_: hftrain.methods.sft.SftTrainer
