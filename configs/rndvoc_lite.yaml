# RNDVoC-Lite (Li et al., 2025; arXiv 2507.20731): 0.9 M parameters, which the paper counts as 0.71 M.
base: rndvoc

model:
  channels: 128
  blocks: 4
