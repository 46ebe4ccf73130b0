# VITS as published (Kim, Kong and Son, 2021; arXiv 2106.06103): 36 M parameters.
# Speakers and languages come from the data.
audio:
  sample_rate: 22050
  n_fft: 1024
  window: 1024
  hop: 256
  bands: 80
  fmax: null
  power_epsilon: 1e-6

model:
  kind: vits
  channels: 192
  hidden_channels: 768
  latent_channels: 192
  text_layers: 6
  heads: 2
  dropout: 0.1
  durations: stochastic
  speaker_channels: 256
  decoder: # HiFi-GAN V1
    channels: 512
    strides: [8, 8, 2, 2]
    upsample_kernels: [16, 16, 4, 4]

discriminators:
  light_scale: {} # DiscriminatorS in the authors' code
  mpd:
    periods: [2, 3, 5, 7, 11]

loss:
  mel: 45
  feature_matching: 2
  kl: 1
  duration: 1

optimizer:
  learning_rate: 2e-4
  betas: [0.8, 0.99]
  epsilon: 1e-9
  decay: 0.999875
  decay_every: 200 # an epoch of the authors' corpus, LJ Speech

data:
  segment: 8192

train:
  steps: 800000
  batch_size: 64
  seed: 1234
