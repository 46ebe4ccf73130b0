# Vocos as published (Siuzdak, 2023; arXiv 2306.00814): 13.5 M parameters, with its own mel convention.
audio:
  sample_rate: 24000
  bands: 100
  fmax: null
  framing: centered
  mel_scale: htk
  power_epsilon: 0
  mel_floor: 1e-7

model:
  kind: vocos
  channels: 512
  hidden_channels: 1536
  blocks: 8

discriminators:
  mpd:
    first_features: false
  band_mrd:
    weight: 0.1

loss:
  objective: hinge
  reduction: mean
  mel: 45
  feature_matching: 1

optimizer:
  learning_rate: 5e-4
  betas: [0.8, 0.9]
  decay: 1
  cosine_steps: 1000000

data:
  segment: 16384

train:
  steps: 1000000
  batch_size: 16
  seed: 4444
