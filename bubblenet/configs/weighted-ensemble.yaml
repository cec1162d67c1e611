# Four class-balanced networks with grid-searched weights, in five folds. Requires GPUs.
split: {folds: 5}
preprocess: {crop: false, sharpen: true, complement: true, equalise: true}
augment:
  strength: 1
  window: 1
  rotation: 35
  shift: [0.35, 0.25]
  zoom: [0.75, 1.25]
  brightness: 0
  contrast: [0.75, 1.25]
  fill: nearest
  interpolation: bicubic
  flip_in_prediction: false
model: {head: one_dense, dropout: 0.5}
train:
  optimizer: adamax
  lr: 1e-4
  weight_decay: 0
  schedule: constant
  batch_size: 32
  balance: oversample # As in the paper's algorithm. Its text describes gan.
stages: {sizes: [256], epochs: 50, unfreeze: 1} # The paper does not specify the epochs.
trials: 4 # One trial per member, with no time limit.
ensemble:
  method: grid # The report also scores the genetic algorithm's weights.
  objective: accuracy
  fixed:
    - model.backbone: legacy_xception
    - model.backbone: resnetv2_50
    # timm has no pretrained weights for this one. Add model.weights: FILE, or use resnetv2_101.
    - {model.backbone: resnetv2_152, model.pretrained: false}
    - model.backbone: inception_resnet_v2
