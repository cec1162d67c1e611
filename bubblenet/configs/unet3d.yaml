# BraTS segmentation with a 3D U-Net, tuned by ADSCFGWO. Requires the `volumes` extra.
# Voxel sizes and epochs are derived from the data, hardware and time limit.
task: segment
objective: dice
split: {val: 0.2, test: 0.1}
train: {batch_size: 4, lr_decay: 0.8}
augment: {rotation: 180, flip_vertical: true, zoom: 0.1, brightness: 0.2, contrast: 0.3}
ensemble: {members: 3}
search:
  searcher: adscfgwo
  space:
    train.lr: {low: 3e-3, high: 2e-2, log: true}
    train.weight_decay: {low: 1e-4, high: 1e-1, log: true}
    volume.tumour_share: {low: 0.4, high: 0.8}
    volume.dice_weight: {low: 0.3, high: 0.7}
    augment.strength: {low: 0.7, high: 1.5}
  starts:
    - train.lr: 1e-2
      train.weight_decay: 1e-2
      volume.tumour_share: 0.6
      volume.dice_weight: 0.5
      augment.strength: 1.0
