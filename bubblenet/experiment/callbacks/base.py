"""The events that a search emits."""

from typing import TYPE_CHECKING

from bubblenet.search.space import Params
from bubblenet.storage.events import CheckpointLost, StageFinished, StageStarted

if TYPE_CHECKING:
    from bubblenet.experiment.search_runner import SearchRunner


class Callback:
    """An observer of a search. Each hook is called after its event is in the journal."""

    def on_restore(self, search: "SearchRunner") -> None:
        """Called once, after the journal is replayed. `search.history` has the earlier results."""

    def on_search_start(self, search: "SearchRunner") -> None:
        """Called before the first job of this process, unless the search has already ended."""

    def on_stage_start(self, search: "SearchRunner", event: StageStarted) -> None:
        """Called when a job is handed to a worker."""

    def on_stage_end(self, search: "SearchRunner", event: StageFinished, params: Params) -> None:
        """Called when a job succeeds or fails. `params` has the values of `search.columns`."""

    def on_checkpoint_lost(self, search: "SearchRunner", event: CheckpointLost, cause: str) -> None:
        """Called when the files of a finished stage turn out to be corrupt."""
