"""Ensembles that are fitted on saved predictions, and the bundle format that stores them."""
