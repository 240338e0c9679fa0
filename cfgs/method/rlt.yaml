# @package _global_
method:
  name: rlt
  columns: answers
  encoder: hftrain.methods.rlt.RltEncoder
  arguments: hftrain.methods.rlt.RltArguments
  full_learning_rate: 1e-6
  adapter_learning_rate: 1e-5
trainer:
  _target_: hftrain.methods.rlt.RltTrainer
  student: null  # Required: a model with the teacher's vocabulary.
  solution_min_weight: 0.01
  kl_weight: 3.0
  kl_max_weight: 0.03
  missing_tag_penalty: 1.0
  rewards: {}  # Further rewards, as for grpo.
