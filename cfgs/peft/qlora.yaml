# LoRA over a base model that is quantised to 4-bit NF4.
defaults:
  - lora
  - _self_
name: qlora
