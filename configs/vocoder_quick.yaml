# tenuto's recipe for half an hour on two CPU cores: a source-filter generator, trained on spectral losses.
audio:
  sample_rate: 22050
  fmax: null

model:
  kind: source_filter

loss:
  mel: 45
  stft: 100

optimizer:
  learning_rate: 4e-3
  muon: true
  warmup_steps: 30
  decay: 0.9996
  decay_every: 1

data:
  segment: 16384

train:
  steps: 10000
  batch_size: 6
  ema: 0.995
  log_every: 100
  validate_every: 1000
  save_every: 1000
