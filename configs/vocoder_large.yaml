# vocoder_quick with wider networks and augmentation, for many speakers and hours to a day on a 16-24 GB GPU.
# Only the start of its learning curve has been measured, on a CPU: see docs/benchmarks.md.
base: vocoder_quick

model:
  channels: 256
  blocks: 8
  spectrum_channels: 48

discriminators:
  log_stft: {width: 2, windows: [256, 1024, 2048]}

optimizer:
  learning_rate: 4e-3
  decay: 0.999985 # it reaches the floor at the last step

data:
  segment: 32768
  augment: true

train:
  steps: 200000
  batch_size: 64
  reconstruction_steps: 2000
  ema: 0.999
  log_every: 500
  validate_every: 5000
  save_every: 5000
