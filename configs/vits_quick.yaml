# tenuto's recipe for a voice from scratch, which learns in minutes on a CPU. docs/recipes.md compares it with VITS.
audio:
  sample_rate: 22050
  fmax: null

model:
  kind: vits
  latent: mel
  channels: 128
  hidden_channels: 256
  text_layers: 3
  durations: deterministic
  duration_channels: 64
  speaker_channels: 32
  language_channels: 16
  decoder:
    kind: source_filter

text:
  symbols: espeak

discriminators:
  log_stft: {}

loss:
  mel: 45
  stft: 100
  stft_resolutions: 4
  kl: 100
  duration: 10

optimizer:
  learning_rate: 4e-3
  muon: true
  warmup_steps: 30
  decay: 0.9996
  decay_every: 1
  decay_floor: 0.05

data:
  segment: 12288

train:
  steps: 6000
  batch_size: 8
  reconstruction_steps: 700
  ema: 0.99
  log_every: 100
  validate_every: 500
  save_every: 500
  score_sentences: true
