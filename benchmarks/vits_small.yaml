# tenuto's own recipe: a small VITS that learns a small vocabulary on a laptop's CPU in minutes.
audio:
  sample_rate: 16000
  n_fft: 512
  window: 512
  hop: 128
  bands: 40
  fmax: null
  power_epsilon: 1e-9

model:
  kind: vits
  channels: 96
  hidden_channels: 192
  latent_channels: 32
  text_layers: 2
  dropout: 0
  posterior_layers: 3
  log_spectrogram: true
  couplings: 2
  coupling_layers: 2
  durations: deterministic
  speaker_channels: 32
  language_channels: 16
  decoder:
    channels: 128
    strides: [8, 4, 4]
    upsample_kernels: [16, 8, 8]
    block_type: 2
    block_kernels: [3, 5]
    block_dilations: [[1, 2], [2, 6]]

discriminators:
  mpd:
    width: 0.125

loss:
  mel: 15
  multiscale_mel: 30
  kl: 0.2 # with VITS's weight of 1, so few latent channels carry too little information and the speech blurs

optimizer:
  learning_rate: 2e-3
  warmup_steps: 100
  decay: 0.99965
  decay_every: 1
  decay_floor: 0.05
  clip_norm: 200

data:
  segment: 2048

train:
  steps: 30000
  batch_size: 16
  reconstruction_steps: 8000 # without discriminators, which before then cost more time than they repay
  ema: 0.995
  validate_every: 500
  save_every: 1000
