# HiFi-GAN V1 at 16 kHz with the four discriminators of Amphion's recipe (Gu et al., 2023; arXiv 2311.14957).
base: hifigan_v1

audio:
  sample_rate: 16000
  fmax: null

discriminators: # besides MPD and MSD
  ms_stft: {}
  cqt: {}

optimizer:
  decay_every: 13500 # an epoch of the authors' corpus: LibriTTS, VCTK and LJ Speech

train:
  batch_size: 32
