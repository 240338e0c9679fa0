# Teach a small chat model to route support messages as JSON. The data is model-written.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
peft: lora
data:
  train: examples/quickstart/train.jsonl
  eval: examples/quickstart/eval.jsonl
  system: Route the message to a team.
train_batch_size: 8
args:
  learning_rate: 1e-3
  num_train_epochs: 4
  logging_steps: 4
output_dir: runs/quickstart
