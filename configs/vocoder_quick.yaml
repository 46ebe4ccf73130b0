# tenuto's recipe for half an hour on two CPU cores: a source-filter generator, against small discriminators.
audio:
  sample_rate: 22050
  fmax: null

model:
  kind: source_filter
  spectrum_channels: 24

discriminators:
  log_stft: {}

loss:
  mel: 45
  stft: 100
  stft_resolutions: 4 # the shortest window is that of the post-filter

optimizer:
  learning_rate: 8e-3
  muon: true
  warmup_steps: 30
  decay: 0.9996
  decay_every: 1
  decay_floor: 0.05

data:
  segment: 16384

train:
  steps: 5000
  batch_size: 6
  reconstruction_steps: 700 # by then the spectral losses alone no longer improve the sound
  ema: 0.99
  log_every: 100
  validate_every: 500
  save_every: 500
