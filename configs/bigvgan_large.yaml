# The large BigVGAN as published (Lee et al., 2022; arXiv 2206.04658): 112 M parameters.
base: bigvgan_base

model:
  channels: 1536
  strides: [4, 4, 2, 2, 2, 2]
  upsample_kernels: [8, 8, 4, 4, 4, 4]
