# hifigan_44k at 48 kHz.
base: hifigan_44k

audio:
  sample_rate: 48000
