# vocoder_finetune with larger batches and discriminators, for hours on a GPU. What it gains has not been measured.
base: vocoder_finetune

discriminators:
  log_stft: {width: 2, windows: [256, 1024, 2048]}

optimizer:
  learning_rate: 3e-4
  decay: 0.99995

train:
  steps: 50000
  batch_size: 16
  keep_discriminators: true # those that come with --from are trained too
  discriminator_warmup_steps: 500
  ema: 0.999
  validate_every: 1000
  save_every: 2000
