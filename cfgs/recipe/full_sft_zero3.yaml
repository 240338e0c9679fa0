# @package _global_
# All weights of a 7B model, on eight GPUs.
#   accelerate launch --config_file accelerate_configs/deepspeed_zero3.yaml --num_processes 8 -m hftrain \
#     recipe=full_sft_zero3 data.train=chats.jsonl
model:
  name: Qwen/Qwen2.5-7B-Instruct
data:
  max_length: 4096
  eval_fraction: 0.01
train_batch_size: 128
args:
  learning_rate: 1e-5
  num_train_epochs: 2
  lr_scheduler_type: cosine
  warmup_steps: 0.05
  activation_checkpointing: true
