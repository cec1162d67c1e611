"""Parse the searchers of a comparison, with their options."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from bubblenet.config.layers import parse_overrides
from bubblenet.errors import InputError
from bubblenet.search import Optimizer, Space
from bubblenet.search.registry import (
    SearcherFactory,
    call_factory,
    resolve_factory,
    split_searcher_options,
)
from bubblenet.search.swarms.swarm import Swarm

DEFAULT_SEARCHERS = ("auto", "tpe", "dcwoa", "adscfgwo", "random")
# A fair comparison gives every searcher the same values for these.
RESERVED_OPTIONS = ("name", "space", "budget", "seed", "starts")
SEARCHER_SEPARATOR = re.compile(r",(?![^,:]*=)")  # Any comma that is not followed by `option=`.


@dataclass(frozen=True)
class SearcherSpec:
    """A searcher with its options.

    It holds the resolved factory, so that a class from a notebook is pickled along with it.
    """

    name: str
    factory: SearcherFactory
    options: dict[str, Any]

    @property
    def label(self) -> str:
        """The canonical `name:options` text, with the options sorted."""
        options = ",".join(
            f"{option}={value if isinstance(value, str) else json.dumps(value, default=str)}"
            for option, value in sorted(self.options.items())
        )
        return f"{self.name}:{options}" if options else self.name

    def create_optimizer(
        self, space: Space, budget: int, seed: int, **shared_options: Any
    ) -> Optimizer:
        options = shared_options | self.options
        return call_factory(self.name, self.factory, space, budget, seed, options)

    def describe_swarm(self, space: Space) -> dict[str, Any] | None:
        """Return the settings of the searcher's swarm, or None if it has no swarm.

        Raises:
            InputError: If an option is invalid.
        """
        try:
            optimizer = self.create_optimizer(space, budget=1, seed=0)
        except InputError as error:
            raise InputError(f"--searcher {self.label}: {error}") from None
        swarm = getattr(optimizer, "swarm", optimizer)
        if not isinstance(swarm, Swarm):
            return None
        return {
            "population": swarm.population,
            "synchronous": swarm.synchronous,
            "guided": swarm is not optimizer,
        }


def parse_searchers(texts: str | Iterable[str] | None) -> dict[str, SearcherSpec]:
    """Return the searchers by label.

    Each text lists one or more, as in `tpe,dcwoa:population=20,synchronous=true`. A searcher is a
    built-in name, a registered name or `module:Class`.
    """
    if isinstance(texts, str):
        texts = [texts]
    searchers: dict[str, SearcherSpec] = {}
    for text in texts or DEFAULT_SEARCHERS:
        if not isinstance(text, str):
            raise InputError(
                f"A searcher must be a string such as 'dcwoa:population=20', got {text!r}."
            )
        for searcher_text in SEARCHER_SEPARATOR.split(text):
            searcher = _parse_searcher(searcher_text)
            if searcher.label in searchers:
                raise InputError(f"--searcher {searcher.label} is given twice. Remove one.")
            searchers[searcher.label] = searcher
    if len(searchers) < 2:
        raise InputError(
            f"A comparison needs at least 2 searchers, got {len(searchers)}. Add another, as in "
            "--searcher random."
        )
    return searchers


def _parse_searcher(text: str) -> SearcherSpec:
    name, options_text = split_searcher_options(text)
    try:
        options = {} if options_text is None else parse_overrides(options_text.split(","))
    except InputError:
        raise InputError(
            f"Cannot parse the options of --searcher {text}. Use the form "
            "dcwoa:population=20,synchronous=true."
        ) from None
    reserved_options = [option for option in options if option in RESERVED_OPTIONS]
    if reserved_options:
        raise InputError(
            f"--searcher {text}: '{reserved_options[0]}' must be the same for every searcher. "
            "Remove that option."
        )
    try:
        factory = resolve_factory(name)
    except InputError as error:
        raise InputError(f"--searcher {text.strip()}: {error}") from None
    return SearcherSpec(name, factory, options)
