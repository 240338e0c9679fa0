# @package _global_
# From examples/custom_method/, whose few rows are model-written:
#   hftrain method=multiple_choice model.name=sentence-transformers/all-MiniLM-L6-v2 data.train=questions.jsonl \
#     data.eval_fraction=0.25 output_dir=runs/choice
#   hftrain predict runs/choice --input questions.jsonl
method:
  name: multiple_choice
  columns:
    question: {}
    choices: {type: list, names: [options]}
    answer: {answer: true}
  model: multiple_choice.MultipleChoice
  architectures: [ForMultipleChoice]
  encoder: multiple_choice.ChoiceEncoder
  full_learning_rate: 1e-4
trainer:
  _target_: multiple_choice.ChoiceTrainer
