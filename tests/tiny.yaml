# The whole of HiFi-GAN's training, small enough for a step to take milliseconds.
base: hifigan_v1
audio: {sample_rate: 8000, n_fft: 128, window: 128, hop: 32, bands: 16, fmax: null}
model:
  channels: 16
  strides: [8, 4]
  upsample_kernels: [16, 8]
  block_kernels: [3, 5]
  block_dilations: [[1, 2], [1, 3]]
discriminators:
  mpd: {periods: [2, 3], width: 0.02}
  msd: {scales: 2, width: 0.02}
optimizer: {learning_rate: 2e-3, decay: 0.99, decay_every: null}
data: {segment: 512, workers: 0}
train: {steps: 6, batch_size: 4, log_every: 2, validate_every: 4, save_every: 4, mos: false}
