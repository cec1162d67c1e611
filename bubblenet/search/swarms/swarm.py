"""The asynchronous base class of the population-based optimizers."""

import math
from abc import abstractmethod
from collections import deque
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bubblenet.errors import InputError
from bubblenet.search.dimensions import Array, Integer, Number
from bubblenet.search.optimizer import Candidate, Optimizer
from bubblenet.search.space import Space

AgentIndices = NDArray[np.intp]


class Solution(NamedTuple):
    """An evaluated position in the unit cube."""

    loss: float
    position: Array


def validate_setting(name: str, value: float, low: float = 0, high: float = math.inf) -> float:
    """Return `value` if it is a finite number in [low, high]. Otherwise raise InputError."""
    if not isinstance(value, Number) or not (math.isfinite(value) and low <= value <= high):
        bounds = f">= {low}" if high == math.inf else f"from {low} to {high}"
        raise InputError(f"{name} must be a number {bounds}, got {value!r}.")
    return value


class Swarm(Optimizer):
    """A population-based optimizer with no barrier between generations.

    An agent moves as soon as its result arrives. An iteration is `population` results. A subclass
    implements `propose_moves`; this class handles budgets, failures and duplicates.

    Args:
        space: The search space.
        population: The number of agents.
        synchronous: Whether to update the leaders only between iterations, as the papers'
            pseudocode does, and not after every result.
        **kwargs: `budget`, `seed` and `starts`, as for `Optimizer`.

    Attributes:
        positions: The position of each agent in the unit cube, with one row per agent.
        losses: The loss of each agent. It is infinite after a failure and before the first result.
        leaders: The best `leader_count` solutions so far, best first.
        iteration: The number of completed iterations.
        stalled_iterations: The number of consecutive iterations that did not improve `best_loss`.

    Raises:
        InputError: If `population` is not an integer >= 2, or another argument is invalid.

    Example:
        >>> from bubblenet.search import Float, Space, Swarm, create, register_searcher
        >>> @register_searcher("drift")
        ... class DriftSwarm(Swarm):
        ...     def propose_moves(self, agents):
        ...         midpoints = (self.positions[agents] + self.leaders[0].position) / 2
        ...         return self.rng.normal(midpoints, 0.3 * (1.01 - self.progress))
        >>> optimizer = create("drift", Space(x=Float(0, 1)), budget=50, population=5)
    """

    leader_count = 1

    def __init__(
        self, space: Space, *, population: int = 10, synchronous: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(space, **kwargs)
        if not isinstance(population, Integer) or population < 2:
            raise InputError(f"population must be an integer >= 2, got {population!r}.")
        if not isinstance(synchronous, bool):
            raise InputError(f"synchronous must be true or false, got {synchronous!r}.")
        self.population = population
        self.synchronous = synchronous
        self.positions = self.rng.random((population, len(space)))
        self.losses = np.full(population, math.inf)
        self.leaders: list[Solution] = []
        self.iteration = 0
        self.stalled_iterations = 0
        self._idle_agents = deque(range(population))
        self._dispatch_count = 0
        self._has_started = np.zeros(population, dtype=bool)
        self._result_counts = np.zeros(population, dtype=int)
        self._agents_by_candidate: dict[int, int] = {}
        self._iteration_solutions: list[Solution] = []
        self._previous_best_loss = math.inf

    @abstractmethod
    def propose_moves(self, agents: AgentIndices) -> Array:
        """Draw a new position for each agent independently, changing only the random state.

        Args:
            agents: Agent indices, which may repeat. `leaders` is not empty when this is called.

        Returns:
            One row per index. Positions outside the unit cube are clipped by the caller.
        """

    def _move_agent(self, agent: int) -> Array:
        """Return the agent's next position. An override may update state, such as a velocity."""
        return self.propose_moves(np.array([agent]))[0]

    def _accepts_position(self, agent: int, point: Array, loss: float) -> bool:
        """Return whether the agent moves to the evaluated point, or keeps its previous position."""
        return True

    def _on_external_move(self, agent: int, point: Array) -> None:
        """Handle the assignment to `agent` of a point that it did not propose."""

    def _on_iteration_end(self) -> None:
        """Handle the end of an iteration, after `stalled_iterations` has been updated."""

    def _get_finite_losses(self) -> Array:
        """Return `losses`, with the worst finite loss in place of failed and pending ones."""
        is_finite = np.isfinite(self.losses)
        worst_loss = self.losses[is_finite].max() if is_finite.any() else self.best_loss
        return np.where(is_finite, self.losses, worst_loss)

    def _sample_positions(self, count: int) -> Array:
        """Return the positions of `count` agents, sampled with replacement."""
        return self.positions[self.rng.integers(self.population, size=count)]

    def _get_next_agent(self) -> int:
        if self._idle_agents:
            return self._idle_agents[0]
        # With more workers than agents, busy agents make further moves in round-robin order.
        return self._dispatch_count % self.population

    def _dispatch_agent(self) -> int:
        """Mark the next agent as busy, and return its index."""
        agent = self._get_next_agent()
        if self._idle_agents:
            self._idle_agents.popleft()
        self._dispatch_count += 1
        self._has_started[agent] = True
        return agent

    def _propose_point(self) -> Array:
        agent = self._get_next_agent()
        if not self._has_started[agent]:
            return self.positions[agent].copy()
        if not self.leaders:
            return self.rng.random(len(self.space))
        return self._move_agent(agent)

    def _on_issue(self, candidate: Candidate, is_proposal: bool) -> None:
        agent = self._dispatch_agent()
        self._agents_by_candidate[candidate.id] = agent
        if not is_proposal:
            self._on_external_move(agent, candidate.point)

    def _on_duplicate(self, point: Array, loss: float | None) -> None:
        if loss is None:
            self._has_started[self._get_next_agent()] = True
        else:
            self._record_result(self._dispatch_agent(), point, loss)

    def _on_result(self, candidate: Candidate, loss: float) -> None:
        self._record_result(self._agents_by_candidate.pop(candidate.id), candidate.point, loss)
        solution = Solution(loss, candidate.point)
        self._iteration_solutions.append(solution)
        if not self.synchronous:
            self._update_leaders([solution])
        if len(self._iteration_solutions) == self.population:
            self._finish_iteration()

    def _finish_iteration(self) -> None:
        if self.synchronous:
            self._update_leaders(self._iteration_solutions)
        self._iteration_solutions = []
        self.iteration += 1
        if self.best_loss < self._previous_best_loss:
            self.stalled_iterations = 0
        else:
            self.stalled_iterations += 1
        self._previous_best_loss = self.best_loss
        self._on_iteration_end()

    def _record_result(self, agent: int, point: Array, loss: float) -> None:
        if not self._result_counts[agent] or self._accepts_position(agent, point, loss):
            self.positions[agent] = point
            self.losses[agent] = loss
        self._result_counts[agent] += 1
        if agent not in self._idle_agents:
            self._idle_agents.append(agent)

    def _update_leaders(self, solutions: list[Solution]) -> None:
        successful = [solution for solution in solutions if solution.loss < math.inf]
        ranked = sorted(self.leaders + successful, key=lambda solution: solution.loss)
        self.leaders = ranked[: self.leader_count]
