# vocos_44k at 48 kHz.
base: vocos_44k

audio:
  sample_rate: 48000
