name: lora
r: 16
lora_alpha: 32
target_modules: all-linear
