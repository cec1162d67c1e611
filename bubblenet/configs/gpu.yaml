# A wider search over two backbones on one GPU, at up to 296 px.
minutes: 30
search:
  space:
    model.backbone: [efficientnet_b0, resnet50]
    train.lr: {low: 3e-4, high: 6e-3, log: true}
    train.weight_decay: {low: 1e-4, high: 1e-1, log: true}
    model.dropout: {low: 0.0, high: 0.4}
    augment.strength: {low: 0.8, high: 1.8}
