# HiFi-GAN V1 as published (Kong, Kim and Bae, 2020; arXiv 2010.05646): 13.9 M parameters, the best of V1 to V3.
audio:
  sample_rate: 22050
  n_fft: 1024
  window: 1024
  hop: 256
  bands: 80
  fmax: 8000

model:
  kind: hifigan
  channels: 512
  strides: [8, 8, 2, 2]
  upsample_kernels: [16, 16, 4, 4]
  block_type: 1
  block_kernels: [3, 7, 11]
  block_dilations: [[1, 3, 5], [1, 3, 5], [1, 3, 5]]

discriminators:
  mpd:
    periods: [2, 3, 5, 7, 11]
  msd:
    scales: 3

loss:
  mel: 45
  feature_matching: 2

optimizer:
  learning_rate: 2e-4
  betas: [0.8, 0.99]
  weight_decay: 0.01
  decay: 0.999
  decay_every: 810 # an epoch of the authors' corpus, LJ Speech

data:
  segment: 8192

train:
  steps: 2500000
  batch_size: 16
  seed: 1234
