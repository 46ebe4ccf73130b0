# RNDVoC with its published sizes and losses (Li et al., 2025; arXiv 2507.20731): 3.6 M parameters, which the paper
# counts as 3.14 M. Its GRN layers and its MRD differ from the authors'. docs/recipes.md explains all three.
audio:
  sample_rate: 22050
  fmax: 8000
  framing: centered
  power_epsilon: 0

model:
  kind: rndvoc
  channels: 256
  squeeze_channels: 64
  blocks: 6
  subbands: [[12, 12], [8, 24], [4, 44]] # [count, bins in each], from low to high
  grn_radius: 3
  amplitude_loss: 45
  phase_loss: 100
  spectrum_loss: 45

discriminators:
  mpd:
    periods: [2, 3, 5, 7, 11]
  mrd:
    resolutions: [[1024, 256, 1024], [2048, 512, 2048], [512, 128, 512]]

loss:
  objective: hinge
  mel: 45
  feature_matching: 1

optimizer:
  learning_rate: 2e-4
  betas: [0.8, 0.99]
  weight_decay: 0.01
  decay: 0.999
  decay_every: 810 # an epoch of the authors' corpus, LJ Speech

data:
  segment: 16384

train:
  steps: 1000000
  batch_size: 16
  seed: 1234
