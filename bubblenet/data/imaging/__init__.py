"""Decode and preprocess pixels."""
