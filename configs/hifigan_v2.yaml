# HiFi-GAN V2 as published: V1 at a quarter of the width, 0.9 M parameters.
base: hifigan_v1

model:
  channels: 128
