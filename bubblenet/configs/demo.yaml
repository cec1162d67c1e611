# A complete run on synthetic phantom scans. Requires no data and no downloads.
trials: 9
data:
  phantoms: 75
model:
  backbone: test_resnet # timm's smallest residual network.
  pretrained: false
stages:
  sizes: [32, 48, 64]
  epochs: [6, 8, 10]
