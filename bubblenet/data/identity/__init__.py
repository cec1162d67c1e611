"""Infer which patient each image belongs to."""
