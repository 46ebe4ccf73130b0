# The large BigVGAN of the same paper: 112 M parameters.
base: bigvgan_base

model:
  channels: 1536
  strides: [4, 4, 2, 2, 2, 2]
  upsample_kernels: [8, 8, 4, 4, 4, 4]
