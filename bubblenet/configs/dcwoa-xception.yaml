# Xception with attention, tuned by DCWOA, trained at 100 to 299 px. Requires GPUs.
trials: 200 # 10 whales, 20 iterations.
split: {val: 0.1, test: 0.1}
preprocess: {crop: extreme_points, clahe: true, bilateral: true}
augment: # The paper does not augment Figshare. To match it, set strength: 0 and flip: false.
  strength: 1
  window: 1
  rotation: 20
  shift: 0.2
  shear: 0.2
  zoom: [0.8, 1.2]
  brightness: [0.2, 1]
  contrast: 0
  fill: nearest
  flip_in_prediction: false
model: {backbone: legacy_xception, squeeze_excite: true, spatial_attention: true, head: three_dense}
train: {lr_rule: paper, schedule: constant}
stages:
  sizes: [100, 128, 244, 256, 299]
  epochs: [40, 80, 80, 80, 80]
  unfreeze: [0.2, 0.4, 0.6, 0.8, 1] # The paper does not specify a schedule.
  order: search_first
ensemble: {method: dcwoa, objective: accuracy} # Combines the best trial's five checkpoints.
search:
  searcher: dcwoa
  space:
    train.lr: {low: 1e-4, high: 1e-2, log: true}
    train.optimizer: [adam, rmsprop, adamw, adamax, nadam]
    model.activation: [relu, tanh, sigmoid]
    model.dropout: {low: 0.2, high: 0.5}
    model.units: {low: 256, high: 1024}
