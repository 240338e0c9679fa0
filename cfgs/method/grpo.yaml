# @package _global_
method:
  name: grpo
  columns: prompts
  encoder: hftrain.methods.grpo.PromptEncoder
  arguments: hftrain.methods.grpo.GrpoArguments
  full_learning_rate: 1e-6
  adapter_learning_rate: 1e-5
trainer:
  _target_: hftrain.methods.grpo.GrpoTrainer
  rewards: {}  # NAME: {_target_: FUNCTION, weight: 1.0, and the function's own arguments}
