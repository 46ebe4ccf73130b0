# vits_finetune with three more stages, of which the last trains the whole voice as VITS does. It needs a GPU.
# What it gains has not been measured. In short runs, training the decoder buzzes and training the text encoder mumbles.
base: vits_finetune

discriminators:
  log_stft: {width: 2}
  mpd: {}

train:
  batch_size: 16
  save_every: 1000

stages:
  posterior: {steps: 3000}
  duration_posterior: # the layers of the duration predictor that only training uses, and that an ONNX file lacks
    data: base
    parts: [durations.frames, durations.posterior_flow, durations.flow.couplings.0]
    losses: [duration]
    learning_rate: 1e-3
    steps: 300
  discriminators:
    parts: []
    losses: [adversarial]
    learning_rate: 1e-3
    steps: 500
  everything:
    parts: [all]
    losses: [mel, kl, duration, adversarial]
    learning_rate: 1e-4
    steps: 10000
