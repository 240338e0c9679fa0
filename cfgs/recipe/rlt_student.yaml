# @package _global_
# RLT, step 3 of 3: train a student on the teacher's explanations.
# These are the published sizes, for eight large GPUs or more.
#   accelerate launch --config_file accelerate_configs/deepspeed_zero3.yaml -m hftrain \
#     recipe=rlt_student data.train=runs/teacher/explanations.jsonl
model:
  name: Qwen/Qwen2.5-7B-Instruct
data:
  ignore: [reward]  # The explanations carry the reward that chose them.
  max_length: 32768
  overflow: drop  # The solution comes last, so a cut example would teach none.
train_batch_size: 96
args:
  num_train_epochs: 3
  learning_rate: 1e-5
  lr_scheduler_type: cosine
  warmup_steps: 0.1
  activation_checkpointing: true
