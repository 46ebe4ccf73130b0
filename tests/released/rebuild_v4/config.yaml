# The full configuration of this tenuto run. It is itself a recipe.
model:
  kind: vits
  channels: 8
  hidden_channels: 16
  latent_channels: 4
  text_layers: 2
  text_kernel: 3
  heads: 2
  dropout: 0.1
  posterior_layers: 2
  log_spectrogram: false
  couplings: 2
  coupling_layers: 2
  durations: stochastic
  duration_channels: null
  duration_epsilon: 1.0e-05
  speaker_channels: 4
  language_channels: 4
  always_embed:
  - speaker
  - language
  decoder:
    channels: 16
    strides:
    - 8
    - 4
    upsample_kernels:
    - 16
    - 8
    block_kernels:
    - 3
    block_dilations:
    - - 1
      - 2
    kind: hifigan
    block_type: 1
    normalize_mel: false
  output_filter: false
  latent: learnt
  prior_blocks: 5
audio:
  sample_rate: 8000
  n_fft: 128
  window: 128
  hop: 32
  bands: 16
  fmin: 0.0
  fmax: null
  framing: same
  mel_scale: slaney
  power_epsilon: 1.0e-06
  mel_floor: 1.0e-05
  mel_gain: 1.0
  mel_offset: 0.0
  mel_limits: null
discriminators:
  mpd:
    width: 0.02
    weight: 1.0
    periods:
    - 2
    first_features: true
    last_stride: 1
  msd: null
  light_scale:
    width: 0.02
    weight: 1.0
  mrd: null
  band_mrd: null
  ms_stft: null
  cqt: null
  log_stft: null
loss:
  objective: least_squares
  reduction: sum
  adversarial: 1.0
  feature_matching: 2.0
  mel: 45.0
  mel_fmax: null
  multiscale_mel: 0.0
  stft: 0.0
  stft_resolutions: 3
  kl: 1.0
  duration: 1.0
optimizer:
  learning_rate: 0.002
  discriminator_lr_factor: 1.0
  muon: false
  betas:
  - 0.8
  - 0.99
  epsilon: 1.0e-09
  weight_decay: 0.01
  weight_decay_on_biases: true
  decay: 0.999875
  decay_every: null
  cosine_steps: null
  warmup_steps: 0
  clip_norm: null
data:
  segment: 512
  held_out: 0.05
  workers: 0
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
  ema: null
  steps: 1
  batch_size: 4
  log_every: 1
  validate_every: 4
  save_every: 1
  keep_checkpoints: 20
  max_skipped_steps: 20
  reconstruction_steps: 0
  discriminator_warmup_steps: 1
  rebuild_steps: 4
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
