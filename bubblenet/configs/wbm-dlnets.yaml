# An SVM on deep features of 16 frozen networks, selected by 8 swarm optimizers.
# On a laptop, try --set 'features.backbones=[efficientnet_b0,densenet201]'.
preprocess:
  crop: extreme_points
features:
  backbones:
    - efficientnet_b0
    - densenet201
    - resnet18
    - resnet50
    - resnet101
    - inception_resnet_v2
    - inception_v3
    - legacy_xception
    - mobilenetv2_100
    - darknet53
    - torchvision/googlenet
    - torchvision/squeezenet1_1
    - torchvision/shufflenet_v2_x1_0 # Substitutes for ShuffleNet v1.
    - cs3darknet_m # Substitutes for DarkNet-19.
    - inception_v4 # Substitutes for GoogLeNet trained on Places365.
    - mnasnet_100 # Substitutes for NASNet-Mobile.
  population: 10
  iterations: 50
  keep: 2 # Two networks passed the paper's threshold, which is keep_above: 0.94.
