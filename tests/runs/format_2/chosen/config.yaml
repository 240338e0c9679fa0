method:
  name: sft
  model: causal_lm
  columns: chats
  architectures: []
  encoder: hftrain.data.sft.SftEncoder
  arguments: transformers.TrainingArguments
  full_learning_rate: 2.0e-05
  adapter_learning_rate: null
model:
  name: model
  revision: null
  dtype: auto
  attn_implementation: null
  chat_template: null
  template_tokens: all
  new_tokens: []
  trust_remote_code: false
  config: {}
  new_head: class_means
  vision_tuning: frozen
  processor_config: {}
  _target_: null
peft:
  name: none
data:
  columns:
    messages: null
    system: null
    prompt: null
    completion: null
    reasoning: null
    image: null
    tools: null
    text: null
    text_pair: null
    label: null
    chosen: null
    rejected: null
    input_ids: null
    labels: null
  system: null
  subset: null
  split: null
  revision: null
  format: null
  encoding: null
  delimiter: null
  quotes: null
  decimal: null
  sheet: null
  literal: false
  ignore: []
  train: train.jsonl
  eval: null
  eval_split: null
  eval_fraction: 0.25
  max_length: null
  overflow: auto
  train_on: answers
  special_tokens: text
  classes: auto
  skip_bad_rows: false
  shuffle: true
  rows_together: 4
  streaming: false
  shuffle_buffer: 10000
train_batch_size: 2
packing:
  enabled: true
  token_budget: null
args:
  use_cpu: true
  learning_rate: 0.0004
  num_train_epochs: 10
  warmup_steps: 1
  load_best_model_at_end: true
auto_settings: true
output_dir: chosen
seed: 42
resume: auto
resume_from: null
resume_mode: continue
accept_changes: false
time_limit: null
checkpoints:
  every: 15m
  keep_every: null
tracking:
  project: null
  group: null
  name: null
  log_code: false
evaluation:
  metrics: []
  functions: {}
  max_examples: 200
  max_new_tokens: null
  batch_size: 32
  patience: null
  samples: 8
save_final_model: true
hub:
  repo: null
  private: true
  tags: []
  license: null
  card_samples: false
hooks: {}
callbacks: {}
trainer:
  _target_: hftrain.methods.sft.SftTrainer
tokenizer: null
dataset: null
slurm:
  nodes: 1
  gpus: 0
  cpus: null
  memory: null
  time: null
  partition: null
  account: null
  constraint: null
  options: {}
  setup: []
  processes: null
  accelerate_config: null
  save_seconds: 180
  retries: 2
optimized_metrics: null
memory_check: refuse
dry_run: false
debug: false
