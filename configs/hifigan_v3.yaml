# HiFi-GAN V3 as published: fewer and lighter blocks, 1.5 M parameters, the fastest of V1 to V3.
base: hifigan_v1

model:
  channels: 256
  strides: [8, 8, 4]
  upsample_kernels: [16, 16, 8]
  block_type: 2
  block_kernels: [3, 5, 7]
  block_dilations: [[1, 2], [2, 6], [3, 12]]
