method: classify
model:
  name: sentence-transformers/all-MiniLM-L6-v2
data:
  train: examples/tutorial/tickets.csv
  columns: {text: Message, label: Team}
  eval_fraction: 0.2
output_dir: runs/tickets
