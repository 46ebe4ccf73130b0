# Turns a voice (--from) into the speaker of ten minutes or more of recordings. docs/your-voice.md explains the stages.
base: vits_medium

audio:
  power_epsilon: 1e-9

model: # the other sizes are those of --from
  posterior_layers: 4
  log_spectrogram: true
  output_filter: true

discriminators: # the decoder stays frozen, and needs none
  light_scale: null
  mpd: null

optimizer:
  betas: [0.9, 0.99]
  weight_decay: 0

data:
  segment: 16384

train:
  batch_size: 2
  log_every: 50
  validate_every: 2000
  save_every: 250
  keep_checkpoints: 2
  score_sentences: true

stages:
  posterior: # an encoder from speech to the base's latents, which ignores timbre
    data: base
    parts: [posterior]
    losses: [posterior]
    learning_rate: 1e-3
    steps: 1000
  control: # learns only the posterior's noise, which is then subtracted from the next stage
    data: base
    control: true
    parts: [flow]
    losses: [kl]
    learning_rate: 2e-4
    steps: 200
  pitch: # learns pitch and intonation
    parts: [flow]
    losses: [kl]
    learning_rate: 2e-4
    steps: 200
    blend: {flow: 0.85}
  rate:
    parts: [durations]
    losses: [rate]
    learning_rate: 5e-5
    steps: 100
  timbre:
    parts: [output_filter]
    losses: [mel]
    learning_rate: 2e-3
    steps: 300
    blend: {output_filter.output: 0.5} # the part of the filter that varies over time. The equaliser is kept whole
