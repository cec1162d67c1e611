"""Observers of a search: the terminal, trials.csv and TensorBoard."""
