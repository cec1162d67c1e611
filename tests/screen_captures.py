"""Synthetic screen captures: a scan inside a scanner's on-screen frame of text."""

import cv2
import numpy as np


def create_capture(seed, radius=70, texture_sigma=2):
    """Return a 256 x 256 image whose scan depends on `seed`, and whose frame does not."""
    rng = np.random.default_rng(seed)
    texture = cv2.GaussianBlur(rng.normal(size=(256, 256)), (0, 0), texture_sigma)
    scan_mask = cv2.circle(np.zeros((256, 256)), (128, 128), radius, 1, -1)
    image = (scan_mask * (90 + 12 * texture / texture.std())).astype(np.uint8)
    frame = np.zeros_like(image)
    for index, baseline in enumerate(range(12, 256, 13)):
        text = f"MI 0.{index} TIs {7 * index} Gn{index} D 4.{index} FR 3{index}Hz AO% 100"
        cv2.putText(frame, text, (2, baseline), cv2.FONT_HERSHEY_SIMPLEX, 0.38, 230)
    frame[127 - radius : 130 + radius, 127 - radius : 130 + radius] = 0
    return np.maximum(image, frame)
