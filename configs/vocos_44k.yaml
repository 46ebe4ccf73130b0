# Vocos at 44.1 kHz, with frames, crops and discriminator windows twice as many samples long as at 24 kHz.
base: vocos

audio:
  sample_rate: 44100
  n_fft: 2048
  window: 2048
  hop: 512
  bands: 128

discriminators:
  band_mrd:
    windows: [4096, 2048, 1024]

data:
  segment: 32768
