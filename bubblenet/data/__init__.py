"""Read, audit, split and preprocess image data sets."""
