"""The on-disk cache of decoded and preprocessed data."""
