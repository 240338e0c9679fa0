# @package _global_
# A 256M-parameter vision-language model learns to name ten kinds of juice carton, with LoRA, on a CPU.
#   hftrain recipe=juice_vision_sft data.train=juice/train
defaults:
  - override /peft: lora
model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct
  processor_config:
    do_image_splitting: false  # One tile for a picture, and not 17.
data:
  system: >-
    Answer with one of: Bravo-Apple-Juice, Bravo-Orange-Juice, God-Morgon-Apple-Juice, God-Morgon-Orange-Juice,
    God-Morgon-Orange-Red-Grapefruit-Juice, God-Morgon-Red-Grapefruit-Juice, Tropicana-Apple-Juice,
    Tropicana-Golden-Grapefruit, Tropicana-Juice-Smooth, Tropicana-Mandarin-Morning.
  columns:
    prompt: <image>Which juice is this?
  eval_fraction: 0.08
train_batch_size: 8
args:
  learning_rate: 1e-3
  num_train_epochs: 1
  warmup_steps: 0.1
  logging_steps: 8
  eval_on_start: false
evaluation:
  metrics: [exact_match]
  max_new_tokens: 24
