# Teach a small chat model to route support messages as JSON. The data is model-written.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
peft: lora
data:
  train: examples/quickstart/train.jsonl
  eval: examples/quickstart/eval.jsonl
  system: Route the message to a team.
evaluation:
  metrics: [exact_match]
output_dir: runs/quickstart
