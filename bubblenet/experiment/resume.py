"""Start a run's journal, or verify that a resumed run has the same settings and data."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from bubblenet.config.applicability import is_ignored
from bubblenet.config.layers import Settings, flatten_settings
from bubblenet.config.resolved import ResolvedConfig
from bubblenet.config.schema import Config
from bubblenet.errors import InputError
from bubblenet.experiment.fingerprints import (
    Fingerprint,
    compute_data_digest,
    describe_difference,
    save_fingerprints,
)
from bubblenet.storage.events import (
    EXTRACTORS_KEY,
    NETWORK_CODE_KEY,
    WEIGHTS_FILES_KEY,
    RunStarted,
)

if TYPE_CHECKING:
    from bubblenet.experiment.preparation import PreparationContext

# `data.` is mutable because the data may move. Its content is compared by digest.
MUTABLE_ON_RESUME = ("minutes", "trials", "open_test", "cluster.", "data.", "report.")
DIGEST_DESCRIPTIONS = {
    EXTRACTORS_KEY: "the digest of the networks' weights",
    NETWORK_CODE_KEY: "the digest of your network's code",
    WEIGHTS_FILES_KEY: "the digest of model.weights",
}
# Increase this and the journal format when the rules for grouping or splitting change.
MIN_FORMAT_WITH_CURRENT_SPLIT = 2


class ResumeValidator:
    """Collects the settings and data that identify a run, and compares them with the journal.

    Call `apply_defaults` and `check_data`, and then `start_run`.

    Attributes:
        stored_start: The journal's first event, or None for a new run.
        resolved: The configuration, with the defaults that have been applied so far.
    """

    def __init__(self, context: "PreparationContext") -> None:
        self._run_directory = context.run_directory
        self._journal = context.journal
        self._pinned_settings: Settings = {}
        self._fingerprints: list[Fingerprint] = []
        self.stored_start = next(iter(context.journal.get_events(RunStarted)), None)
        self.resolved = context.resolved
        if self.stored_start is not None and not self.resolved.is_set("preprocess.version"):
            version = get_preprocess_version(self.stored_start)
            self.resolved = self.resolved.with_overrides({"preprocess.version": version})

    def needs_stored_split(self, fingerprints: list[Fingerprint]) -> bool:
        """Return whether earlier splitting rules gave the run other `fingerprints`."""
        if self.stored_start is None or self.stored_start.format >= MIN_FORMAT_WITH_CURRENT_SPLIT:
            return False
        return self.stored_start.data_digest != compute_data_digest(fingerprints)

    def apply_defaults(
        self, fit_defaults: Callable[[ResolvedConfig], Settings] = lambda _: {}
    ) -> Config:
        """Apply `fit_defaults` to a new run, or the stored defaults to a resumed one.

        This may be called again, for defaults that depend on the preprocessed data.
        """
        defaults = self.stored_start.defaults if self.stored_start else fit_defaults(self.resolved)
        self.resolved = self.resolved.with_defaults(defaults)
        self.pin_settings(flatten_settings(self.resolved.config.model_dump(mode="json")))
        return self.resolved.config

    def pin_settings(self, settings: Settings) -> None:
        """Require `settings` to stay the same throughout the run."""
        self._pinned_settings |= settings
        if self.stored_start is None:
            return
        stored_settings = {
            key: value
            for key, value in self.stored_start.settings.items()
            if key == "search.space" or not is_ignored(self.resolved.config, key)
        }
        if changes := _list_changes(stored_settings, self._pinned_settings):
            # Fixing a searched setting also changes the space. Report the shorter message.
            raise InputError(
                f"{self._run_directory.storage.location} holds another run: "
                f"{min(changes, key=len)}. Use the same settings to resume it, or another --out."
            )

    def check_data(self, fingerprints: list[Fingerprint]) -> None:
        """Raise InputError if the run was started on other samples, labels or splits."""
        self._fingerprints = fingerprints
        if self.stored_start and self.stored_start.data_digest != compute_data_digest(fingerprints):
            run_directory = self._run_directory
            raise InputError(
                f"{run_directory.storage.location} holds a run on other data. The difference: "
                f"{describe_difference(run_directory.fingerprints, fingerprints)}. Give the "
                f"same data to resume it ({run_directory.split} lists it), or another --out."
            )

    def start_run(self) -> None:
        """Write the run's identity. Call this after every check that can reject the input."""
        if self.stored_start is None:
            event = RunStarted(
                elapsed_seconds=0,
                settings=self._pinned_settings,
                defaults=self.resolved.fitted_defaults,
                data_digest=compute_data_digest(self._fingerprints),
            )
            self._journal.append(event)
        else:
            self._check_stored_keys(self.stored_start.settings)
        save_fingerprints(self._run_directory.fingerprints, self._fingerprints)
        self._run_directory.write_config(self.resolved.config)

    def _check_stored_keys(self, stored_settings: Settings) -> None:
        """Reject an unknown key, so that renaming one without a migration cannot skip its check."""
        for key in stored_settings:
            if key not in self._pinned_settings and not key.startswith(MUTABLE_ON_RESUME):
                raise InputError(
                    f"The run in {self._run_directory.storage.location} depends on {key!r}, "
                    "which this version of bubblenet does not know. Resume it with the version "
                    "that started it."
                )


def get_preprocess_version(event: RunStarted) -> int:
    """Return a run's `preprocess.version`. A journal without that key means version 1."""
    return event.settings.get("preprocess.version", 1)


def _list_changes(stored_settings: Settings, settings: Settings) -> list[str]:
    # The fixed value of a key that is searched unconditionally is never used.
    searched_keys = {key for key, entry in settings["search.space"].items() if not entry["when"]}
    searched_keys &= stored_settings["search.space"].keys()
    return [
        f"{DIGEST_DESCRIPTIONS.get(key, key)} was {value!r} and is now {settings[key]!r}"
        for key, value in stored_settings.items()
        if not key.startswith(MUTABLE_ON_RESUME)
        and key not in searched_keys
        and settings.get(key, value) != value
    ]
