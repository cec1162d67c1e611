"""Schedulers, which decide what job a free worker runs next. They import neither Ray nor torch."""

from bubblenet.search.schedulers.protocol import Budget, Job, Scheduler

__all__ = ["Budget", "Job", "Scheduler"]
