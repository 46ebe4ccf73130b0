# vocoder_finetune for builtin:vocoder and other source-filter models, which the mel and STFT losses would make buzz.
base: vocoder_finetune

loss:
  adversarial: 2
  feature_matching: 4
  stft: 100
  stft_resolutions: 4
  harmonicity: 3000

optimizer:
  discriminator_lr_factor: 10
