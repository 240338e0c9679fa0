# Later entries win. The keys and their defaults are in hftrain/config/ and docs/config.md.
defaults:
  - hftrain_defaults
  - _self_
  - method: sft
  - peft: none
  - hftrain_user_file
  - recipe: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

# hftrain keeps the run folder itself, so Hydra writes nothing.
hydra:
  output_subdir: null
  run:
    dir: .
  job:
    chdir: false
