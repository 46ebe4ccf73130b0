# Fine-tunes a Piper .onnx (--from) on minutes of speech, on a CPU. Only the decoder's last stage is trained, so the
# voice takes on the new speaker's timbre and keeps its own pitch, rhythm and clarity. With a GPU, use vits_medium.
base: vits_medium

discriminators:
  light_scale: {width: 0.25}
  mpd: {width: 0.25}

loss: # the text encoder, the flow and the duration predictor are frozen, so their losses are skipped
  kl: 0
  duration: 0

optimizer:
  learning_rate: 1e-4

data:
  segment: 16384

train:
  steps: 300
  batch_size: 2
  rebuild_steps: 400
  discriminator_warmup_steps: 20
  freeze: [text_encoder, durations, flow, posterior, decoder.input, decoder.stages.0, decoder.stages.1]
  ema: 0.98
  log_every: 50
  validate_every: 100
