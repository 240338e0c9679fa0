# @package _global_
method:
  name: sft
  columns: chats
trainer:
  _target_: hftrain.methods.sft.SftTrainer
