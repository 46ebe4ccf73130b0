audio:
  sample_rate: 22050
  fmax: null

model:
  kind: vocos
  channels: 256
  hidden_channels: 768
  blocks: 6
  amplitude_prior: true

discriminators:
  mpd:
    width: 0.125
  msd:
    width: 0.125

loss:
  mel: 15
  multiscale_mel: 15

optimizer:
  learning_rate: 2e-3
  betas: [0.8, 0.99]
  decay: 0.9998
  decay_every: 1
  warmup_steps: 50

train:
  steps: 20000
  batch_size: 8
  reconstruction_steps: 4000
  ema: 0.99
  log_every: 50
  validate_every: 500
  save_every: 500
