# The whole of VITS's training, small enough for a step to take a fraction of a second.
base: vits
audio: {sample_rate: 8000, n_fft: 128, window: 128, hop: 32, bands: 16}
model:
  channels: 8
  hidden_channels: 16
  latent_channels: 4
  text_layers: 2
  posterior_layers: 2
  couplings: 2
  coupling_layers: 2
  speaker_channels: 4
  decoder: {channels: 16, strides: [8, 4], upsample_kernels: [16, 8], block_kernels: [3], block_dilations: [[1, 2]]}
discriminators:
  mpd: {periods: [2], width: 0.02}
  light_scale: {width: 0.02}
optimizer: {learning_rate: 2e-3}
data: {segment: 512, workers: 0}
train: {steps: 6, batch_size: 4, log_every: 2, validate_every: 4, save_every: 4, mos: false}
