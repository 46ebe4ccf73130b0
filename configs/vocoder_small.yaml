# tenuto's own recipe, which trains on a laptop's CPU in minutes: a narrow Vocos with FreeV's amplitude prior.
audio:
  sample_rate: 22050
  fmax: null # the amplitude prior predicts nothing above fmax

model:
  kind: vocos
  channels: 256
  hidden_channels: 768
  blocks: 6
  amplitude_prior: true
  refinements: 8 # in vocode and export; training, validation and eval see the network alone

discriminators: # no MSD: even a narrow one triples the time of a step on a CPU
  mpd:
    width: 0.125

loss:
  mel: 45
  multiscale_mel: 45

optimizer:
  learning_rate: 1e-3
  warmup_steps: 50
  decay: 0.9997
  decay_every: 1
  decay_floor: 0.05

data:
  segment: 16384 # long enough that the receptive field of some frames lies inside the crop, as at inference

train:
  steps: 10000
  batch_size: 4
  reconstruction_steps: 1500
  ema: 0.99
  log_every: 50
  validate_every: 250
  save_every: 500
