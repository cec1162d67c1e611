"""The task `classify`: fine-tune image classifiers and ensemble them."""
