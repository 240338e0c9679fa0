# @package _global_
# From examples/custom_method/:
#   hftrain method=focal model.name=sentence-transformers/all-MiniLM-L6-v2 data.train=labelled.csv
method:
  name: focal
  model: sequence_classification
  encoder: hftrain.methods.classify.ClassifyEncoder
trainer:
  _target_: focal.FocalTrainer
  gamma: 2.0
