# @package _global_
# RLT, step 2 of 3: reinforce the teacher, then write runs/teacher/explanations.jsonl.
# These are the published sizes, for eight large GPUs or more.
#   accelerate launch --config_file accelerate_configs/deepspeed_zero3.yaml -m hftrain \
#     recipe=rlt_teacher model.name=runs/warmup data.train=traces.jsonl output_dir=runs/teacher args.generation_batch_size=64
defaults:
  - override /method: rlt
trainer:
  student: bespokelabs/Bespoke-Stratos-7B
data:
  max_length: 16384
train_batch_size: 16  # Questions, each with args.num_generations explanations.
args:
  num_generations: 64
  max_completion_length: 16384
  max_steps: 125
  learning_rate: 1e-6
  lr_scheduler_type: constant
  per_device_train_batch_size: 1
  logging_steps: 1
  activation_checkpointing: true
hooks:
  explain:
    _target_: hftrain.methods.rlt_explain.explain
    candidates: 4
