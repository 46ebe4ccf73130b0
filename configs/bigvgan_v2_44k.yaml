# BigVGAN v2 with the sizes of NVIDIA's 44.1 kHz release that has 128 bands and hop 512: 122 M parameters.
base: bigvgan_v2

audio:
  sample_rate: 44100
  n_fft: 2048
  window: 2048
  hop: 512
  bands: 128

model:
  strides: [8, 4, 2, 2, 2, 2]
  upsample_kernels: [16, 8, 4, 4, 4, 4]
