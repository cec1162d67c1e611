# A search over three backbones on a running Ray cluster, with one GPU per stage.
minutes: 120
cluster: {address: auto, gpus: 1} # [1, 1, 2] trains the last stage on two GPUs.
search:
  space:
    model.backbone: [efficientnet_b0, resnet50, densenet201]
    train.lr: {low: 3e-4, high: 6e-3, log: true}
    train.weight_decay: {low: 1e-4, high: 1e-1, log: true}
    model.dropout: {low: 0.0, high: 0.4}
    augment.strength: {low: 0.8, high: 1.8}
ensemble: {members: 8}
