# In this folder: hftrain waves.yaml
model:
  _target_: waves.Regressor
  samples: 32
  width: 64
dataset:
  _target_: waves.make_waves
  count: 1000
  samples: ${model.samples}
trainer:
  _target_: hftrain.batching.trainer.StepTrainer
train_batch_size: 32
args:
  learning_rate: 1e-2
  num_train_epochs: 5
output_dir: runs/waves
