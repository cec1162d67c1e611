"""Bayesian optimization: a Gaussian process ranks many proposals, and the best one is evaluated."""

from bubblenet.search.gp.searcher import GPSearcher

__all__ = ["GPSearcher"]
