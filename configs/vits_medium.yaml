# The size of Piper's medium voices: VITS with HiFi-GAN V3 as its decoder, 24 M parameters, fast on a CPU.
base: vits

model:
  speaker_channels: 512
  decoder:
    channels: 256
    strides: [8, 8, 4]
    upsample_kernels: [16, 16, 8]
    block_type: 2
    block_kernels: [3, 5, 7]
    block_dilations: [[1, 2], [2, 6], [3, 12]]

optimizer:
  decay_every: 400 # an epoch of LJ Speech, at this batch size

train:
  batch_size: 32
