# BigVGAN v2 at 24 kHz: the large generator, a CQT discriminator and a multi-scale mel loss.
# The batch size is that of NVIDIA's released models.
base: bigvgan_large

model:
  output_tanh: false
  output_bias: false

discriminators:
  mrd: null
  cqt:
    width: 4 # 128 channels

loss:
  mel: 0
  multiscale_mel: 15

optimizer:
  clip_norm: 500

data:
  segment: 65536

train:
  steps: 5000000
  batch_size: 32
