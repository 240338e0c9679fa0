# @package _global_
method:
  name: mlm_u
  columns: texts
  architectures: [ForMaskedLM]
  model: masked_lm
  encoder: hftrain.methods.mlm_u.MlmEncoder
  full_learning_rate: 5e-5
trainer:
  _target_: hftrain.methods.mlm_u.MlmTrainer
  rate: null  # Drawn for each sequence. A fixed rate, such as 0.15, gives ordinary MLM.
  scale_loss: false  # Weigh sequences equally, rather than hidden tokens.
