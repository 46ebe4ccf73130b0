# BigVGAN-base as published (Lee et al., 2022; arXiv 2206.04658): 14 M parameters at 24 kHz.
audio:
  sample_rate: 24000
  bands: 100
  fmax: null # 12,000 Hz at this sample rate

model:
  kind: bigvgan
  channels: 512
  strides: [8, 8, 2, 2]
  upsample_kernels: [16, 16, 4, 4]
  activation: snakebeta

discriminators:
  mpd: {}
  mrd: {}

optimizer:
  learning_rate: 1e-4
  betas: [0.8, 0.99]
  decay: 0.9999996
  decay_every: 1
  clip_norm: 1000

data:
  segment: 8192

train:
  steps: 1000000
  batch_size: 32
