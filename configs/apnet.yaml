# APNet as published (arXiv 2305.07952): 72 M parameters at frame rate, trained as HiFi-GAN is, with three more losses.
base: hifigan_v1

audio:
  sample_rate: 16000
  n_fft: 1024
  window: 320
  hop: 80
  fmax: null # 8,000 Hz at this rate
  framing: centered

model:
  kind: apnet
  channels: 512
  amplitude_loss: 45
  phase_loss: 100
  spectrum_loss: 20

data:
  segment: 8000
