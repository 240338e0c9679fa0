# @package _global_
method:
  name: distill
  columns: chats
  model: causal_lm
  encoder: hftrain.methods.sft.SftEncoder
trainer:
  _target_: hftrain.methods.distill.DistillTrainer
  teacher: null  # Required: a model or a run with the student's tokenizer.
  divergence: forward_kl  # Or reverse_kl, or jsd.
  temperature: 1.0
  label_weight: 0.0  # The share of the ordinary loss, on the data's answers.
  answers: data  # Or student, to be judged on its own samples.
  max_new_tokens: 128  # In such a sample.
