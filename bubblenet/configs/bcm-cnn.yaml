# Tumour detection with Inception-ResNetV2, tuned by ADSCFGWO. Requires GPUs.
# The data is BraTS cases, with slice labels derived from the masks, or any two-class images.
trials: 800 # 10 agents, 80 iterations.
baselines: true # `compare` also scores the untuned network and four classical models.
data: {slices_of: flair}
model: {backbone: inception_resnet_v2}
stages: {sizes: [299], epochs: 20, unfreeze: 1}
train: # The paper's training options, which the untuned baseline uses unchanged.
  optimizer: sgd
  lr: 1e-4
  momentum: 0.9
  weight_decay: 1e-4
  batch_size: 8
  schedule: step
  drop_factor: 0.1
  drop_epochs: 10
augment:
  {window: 1, rotation: 180, shift: 0.1, zoom: [0.9, 1.1], brightness: 0, contrast: 0, flip_vertical: true}
ensemble: {members: 1}
search:
  searcher: adscfgwo
  space: # The paper does not specify the ranges.
    train.lr: {low: 1e-4, high: 3e-2, log: true}
    train.momentum: {low: 0.8, high: 0.95}
    train.weight_decay: {low: 1e-5, high: 1e-2, log: true}
    train.drop_factor: {low: 0.05, high: 0.5, log: true}
    train.batch_size: [8, 16, 32]
