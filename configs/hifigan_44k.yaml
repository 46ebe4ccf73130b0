# HiFi-GAN V1 at 44.1 kHz, with one more upsampling stage. A frame and a crop last as long as they do at 22.05 kHz.
base: hifigan_v1

audio:
  sample_rate: 44100
  n_fft: 2048
  window: 2048
  hop: 512
  bands: 128
  fmax: null

model:
  strides: [8, 8, 2, 2, 2]
  upsample_kernels: [16, 16, 4, 4, 4]

discriminators: # as in BigVGAN, MRD replaces MSD, two of whose three scales filter the high frequencies out
  msd: null
  mrd:
    resolutions: [[2048, 240, 1200], [4096, 480, 2400], [1024, 100, 480]]

data:
  segment: 16384
