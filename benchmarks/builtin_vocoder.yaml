# How builtin:vocoder was trained. `python benchmarks/vocoders.py builtin` trains and exports it.
base: vocoder_quick

optimizer:
  decay: 0.9998

data:
  augment: true
  balance: speaker
  held_out: 0.002

train:
  steps: 14000
  reconstruction_steps: 2000
  ema: 0.998
  validate_every: 2000
  save_every: 2000
  mos: false
