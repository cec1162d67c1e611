"""Ask-and-tell optimizers over a search space. This package imports neither torch nor Ray.

The adapters are in `bubblenet.search.tune` (Ray Tune) and `bubblenet.search.optuna` (Optuna).

Example:
    >>> from bubblenet.search import Float, Space, create
    >>> optimizer = create("auto", Space(x=Float(-5, 5)), budget=20, seed=0)
    >>> for _ in range(20):
    ...     candidate = optimizer.ask()
    ...     optimizer.tell(candidate, (candidate.params["x"] - 2) ** 2)
    >>> round(optimizer.best.params["x"])
    2
"""

from bubblenet.search.dimensions import Choice, Float, Int, Ordinal
from bubblenet.search.optimizer import Candidate, Optimizer
from bubblenet.search.registry import create, list_searchers, register_searcher
from bubblenet.search.space import Space
from bubblenet.search.swarms.swarm import Swarm

__all__ = [
    "Candidate",
    "Choice",
    "Float",
    "Int",
    "Optimizer",
    "Ordinal",
    "Space",
    "Swarm",
    "create",
    "list_searchers",
    "register_searcher",
]
