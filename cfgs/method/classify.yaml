# @package _global_
method:
  name: classify
  columns: labelled_texts
  architectures: [ForSequenceClassification, SEQ_CLS]
  model: sequence_classification
  encoder: hftrain.methods.classify.ClassifyEncoder
  full_learning_rate: 5e-5
  adapter_learning_rate: 5e-4
trainer:
  _target_: hftrain.methods.classify.ClassifyTrainer
