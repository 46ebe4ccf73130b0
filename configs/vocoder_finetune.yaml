# Adapts any vocoder (--from) to new speakers. The generator and the mel settings are those of --from.
base: hifigan_v2

discriminators: # small and new, since most released vocoders come without their own
  mpd: null
  msd: null
  log_stft: {}

loss:
  adversarial: 2
  feature_matching: 4
  mel: 45
  stft: 100
  stft_resolutions: 4
  harmonicity: 3000 # without it, the mel and STFT losses make the upper bands of a source-filter model buzz

optimizer:
  learning_rate: 1e-3
  muon: true
  discriminator_lr_factor: 3 # new discriminators must catch up with a trained generator
  warmup_steps: 30
  decay: 0.9994
  decay_every: 1
  decay_floor: 0.05

data:
  segment: 8192

train:
  steps: 3500
  batch_size: 4
  discriminator_warmup_steps: 100
  ema: 0.99
  log_every: 50
  validate_every: 250
  save_every: 250
