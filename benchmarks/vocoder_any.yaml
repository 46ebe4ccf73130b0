# How builtin:vocoder is trained.
base: vocoder_quick

model:
  spectrum_channels: 24

optimizer:
  learning_rate: 8e-3

data:
  augment: true
  balance: speaker
  held_out: 0.001

train:
  ema: 0.995
  validate_every: 1000
  keep_checkpoints: 100
