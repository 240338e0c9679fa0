# @package _global_
# RLT, step 1 of 3: teach the teacher's layout. The rows have a question, a solution and a reasoning_trace.
# These are the published sizes, for eight large GPUs or more.
#   accelerate launch --config_file accelerate_configs/deepspeed_zero3.yaml -m hftrain \
#     recipe=rlt_warmup data.train=traces.jsonl output_dir=runs/warmup
method:
  encoder: hftrain.methods.rlt_layout.WarmUpEncoder
model:
  name: Qwen/Qwen2.5-7B-Instruct
data:
  max_length: 16384
train_batch_size: 16
args:
  num_train_epochs: 10
  learning_rate: 1e-5
  lr_scheduler_type: cosine
  warmup_steps: 0.05
  weight_decay: 1e-4
  adam_beta2: 0.95
  activation_checkpointing: true
