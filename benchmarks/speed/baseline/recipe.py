"""The training settings and search space of both baselines."""

IMAGE_SIZE = 128
EPOCHS = 8
BATCH_SIZE = 32
WARMUP_FRACTION = 0.2  # Of the one-cycle schedule.
# ASHA has rungs at 1, 2 and 4 epochs, and promotes the better half at each.
GRACE_EPOCHS = 1
REDUCTION_FACTOR = 2
IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)

# Augmentation limits at strength 1, equal to bubblenet's defaults.
MAX_ROTATION_DEGREES = 15.0
MAX_SHIFT = 0.06
MAX_LOG_ZOOM = 0.12
MAX_BRIGHTNESS_CHANGE = 0.15
MAX_CONTRAST_CHANGE = 0.15

# (low, high, is_log) for each parameter.
SPACE = {
    "lr": (3e-4, 8e-3, True),
    "weight_decay": (1e-4, 1e-1, True),
    "dropout": (0.0, 0.4, False),
    "strength": (0.5, 1.5, False),
}
