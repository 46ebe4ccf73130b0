# APNet as published (Ai and Ling, 2023; arXiv 2305.07952): 72 M parameters, all at the frame rate.
# It trains like HiFi-GAN, with added losses on the amplitude, the phase and the complex spectrum.
base: hifigan_v1

audio:
  sample_rate: 16000
  n_fft: 1024
  window: 320
  hop: 80
  fmax: null # 8,000 Hz at this sample rate
  framing: centered

model:
  kind: apnet
  channels: 512
  amplitude_loss: 45
  phase_loss: 100
  spectrum_loss: 20

data:
  segment: 8000
