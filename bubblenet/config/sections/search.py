"""The `search` and `cluster` sections."""

from typing import Annotated, Any, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from bubblenet.config.fields import PerStage, SearcherName, Section, define_setting, ensure_list

# The arguments of `bubblenet.search.create` that the run derives from other settings.
RESERVED_SEARCHER_OPTIONS = {"name", "space", "budget", "seed", "starts"}


class Parameter(Section):
    """One entry of the search space: a range, or a list of values."""

    low: int | float | None = None
    high: int | float | None = None
    log: bool = False
    step: PositiveInt | PositiveFloat | None = None
    values: Annotated[list[Any], Field(min_length=1)] | None = None
    when: dict[str, list[Any]] = define_setting(
        {}, "Search this parameter only when these other keys have one of the listed values"
    )

    @model_validator(mode="before")
    @classmethod
    def _expand_list_shorthand(cls, value: Any) -> Any:
        if not isinstance(value, list | dict | cls):
            raise ValueError(
                "expected a list of values, or a range such as {low: 1e-4, high: 1e-2}"
            )
        return {"values": value} if isinstance(value, list) else value

    @model_validator(mode="after")
    def _validate_range_or_values(self) -> Self:
        bounds = [bound for bound in (self.low, self.high) if bound is not None]
        expected_bound_count = 2 if self.values is None else 0
        if len(bounds) != expected_bound_count:
            raise ValueError("expected either both low and high, or a list of values")
        return self

    @property
    def boundary_values(self) -> list[Any]:
        """The two bounds of a range, or every value of a list."""
        return [self.low, self.high] if self.values is None else self.values


class Search(Section):
    """The search algorithm and the hyperparameter space."""

    searcher: SearcherName = define_setting(
        "auto", "Name of the [search algorithm](../guides/searchers.md), or `module:Class`"
    )
    options: dict[str, Any] = define_setting(
        {}, "[Keyword arguments](python-api.md#searchers) of the searcher"
    )
    space: dict[str, Parameter] = define_setting(
        {},
        "[Search space](../guides/configuration.md#search-space): a range or a list of values for "
        "each searched key",
    )
    starts: list[dict[str, Any]] = define_setting(
        [], "Points of the search space to evaluate first"
    )

    @model_validator(mode="after")
    def _reject_reserved_options(self) -> Self:
        if reserved_names := self.options.keys() & RESERVED_SEARCHER_OPTIONS:
            raise ValueError(
                f"options cannot contain '{min(reserved_names)}', which is reserved for the run; "
                "remove it"
            )
        return self


class Cluster(Section):
    """The Ray cluster, and the resources of its workers."""

    ray: bool = define_setting(
        True, "Whether to train on Ray. If false, stages run in this process, as a debugger needs"
    )
    address: str | None = define_setting(
        None, "Address of [a running Ray cluster](../guides/clusters.md): `auto` or `HOST:PORT`"
    )
    workers: PositiveInt | None = define_setting(
        None, "Maximum number of workers. Derived from the hardware by default"
    )
    cpus: PositiveInt | None = define_setting(
        None, "CPU cores per worker. Derived from the hardware by default"
    )
    gpus: PerStage[Annotated[float, Field(ge=0, le=1024)]] | None = define_setting(
        None,
        "GPUs per stage: a fraction of one GPU, an integer, or "
        "[a list with one value per stage](../guides/clusters.md#gpus-per-stage). By default, "
        "[up to eight workers](../guides/configuration.md#gpus) share a local GPU. Set 1 for a GPU "
        "in exclusive-process mode",
    )
    stall_minutes: PositiveFloat = define_setting(
        10.0, "Timeout after which a worker that has completed no training step is replaced"
    )

    @property
    def requested_gpus(self) -> list[float]:
        """`gpus` as a list, which is empty if it is not set."""
        return [] if self.gpus is None else ensure_list(self.gpus)

    @model_validator(mode="after")
    def _validate_gpus(self) -> Self:
        gpu_counts = self.requested_gpus
        if any(count > 1 and count % 1 for count in gpu_counts):
            raise ValueError(f"gpus must be a fraction of one GPU or an integer, got {self.gpus}")
        if any(gpu_counts) and not all(gpu_counts):
            raise ValueError(f"gpus must be > 0 for every stage or for none, got {self.gpus}")
        if max(gpu_counts, default=0) > 1 and not self.ray:
            raise ValueError(f"gpus > 1 requires cluster.ray=true, got gpus={self.gpus}")
        return self

    @model_validator(mode="after")
    def _validate_address(self) -> Self:
        # The messages omit the address, because it may contain a password.
        if self.address is None:
            return self
        if not self.ray:
            raise ValueError("address cannot be used with cluster.ray=false; remove one of them")
        if "@" in self.address:
            raise ValueError("address must contain no credentials; set RAY_AUTH_TOKEN instead")
        if "://" in self.address:
            raise ValueError(
                "address must be auto or HOST:PORT, and works only on a node of the cluster. "
                "From another machine, use 'bubblenet submit'"
            )
        return self
