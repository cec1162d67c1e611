"""Assign patients to the training, validation and test splits."""
