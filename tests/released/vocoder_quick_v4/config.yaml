# The full configuration of this tenuto run. It is itself a recipe.
model:
  kind: source_filter
  channels: 16
  blocks: 1
  pitch_range:
  - 60.0
  - 500.0
audio:
  sample_rate: 8000
  n_fft: 256
  window: 256
  hop: 32
  bands: 16
  fmin: 0.0
  fmax: null
  framing: same
  mel_scale: slaney
  power_epsilon: 1.0e-09
  mel_floor: 1.0e-05
  mel_gain: 1.0
  mel_offset: 0.0
  mel_limits: null
discriminators:
  mpd: null
  msd: null
  light_scale: null
  mrd: null
  band_mrd: null
  ms_stft: null
  cqt: null
  log_stft:
    width: 0.125
    weight: 1.0
    windows:
    - 64
loss:
  objective: least_squares
  reduction: sum
  adversarial: 1.0
  feature_matching: 2.0
  mel: 45.0
  mel_fmax: null
  multiscale_mel: 0.0
  stft: 100.0
  stft_resolutions: 1
  kl: 1.0
  duration: 1.0
optimizer:
  learning_rate: 0.004
  discriminator_lr_factor: 1.0
  muon: true
  betas:
  - 0.8
  - 0.99
  epsilon: 1.0e-08
  weight_decay: 0.01
  weight_decay_on_biases: true
  decay: 0.9996
  decay_every: 1
  cosine_steps: null
  warmup_steps: 30
  clip_norm: null
data:
  segment: 512
  held_out: 0.05
  workers: null
  max_seconds: 90.0
  balance: null
  mels: null
train:
  seed: 1234
  precision: auto
  micro_batch: null
  micro_batch_frames: null
  checkpointing: null
  compile: false
  cuda_graphs: false
  freeze: []
  ema: 0.99
  steps: 4
  batch_size: 2
  log_every: 1
  validate_every: 500
  save_every: 500
  keep_checkpoints: 3
  max_skipped_steps: 20
  reconstruction_steps: 2
  discriminator_warmup_steps: 500
  rebuild_steps: 1000
  estimate_memory: true
  mos: false
  score_sentences: false
  whisper: openai/whisper-tiny
  keep_discriminators: false
text:
  symbols: characters
  language: null
  lowercase: true
  composed: false
  test_sentences: []
delivery:
  speed: 1.0
  noise: 0.667
  duration_noise: 0.8
  pause: 0.25
  seed: 0
stages: {}
