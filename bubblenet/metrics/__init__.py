"""Metrics of predicted probabilities, with confidence intervals and significance tests."""
