# tenuto train examples/own_generator.yaml --plugin examples/own_generator.py --data FOLDER --out runs/own
base: hifigan_v1
model: {kind: subpixel, channels: 128}
discriminators:
  mpd: {periods: [2, 3], width: 0.1}
  msd: null
  envelope: {weight: 0.5}
loss:
  level: {weight: 10}
train: {steps: 200, batch_size: 4, log_every: 50, validate_every: 100}
