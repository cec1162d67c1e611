"""Task-independent text of a result, shared by the terminal and the HTML report."""

from collections.abc import Mapping
from typing import Any

MIN_TEST_PATIENTS = 10  # A smaller test set triggers a note.
MIN_COMPLETE_FRACTION = 0.995  # A stage with a smaller fraction of its planned steps is truncated.
SPLIT_TITLES = {"train": "Training", "val": "Validation", "test": "Test"}
INFERRED_PATIENT_SOURCES = {
    "folders": "directory names",
    "volumes": "volume file names",
    "cases": "case names",
}


def format_duration(seconds: float) -> str:
    """Return `seconds` as M:SS, or as H:MM:SS from one hour."""
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{seconds:02}" if hours else f"{minutes}:{seconds:02}"


def format_count(count: int, noun: str) -> str:
    """Return `count` and `noun`, with a plural "s" unless `count` is 1."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_split_size(data: Mapping[str, Any], split: str) -> str:
    """Return the number of samples in `split`, and of patients if they are identified."""
    samples = format_count(data[split]["images"], data.get("unit", "image"))
    patients = format_count(data[split]["groups"], "patient")
    return f"{samples} of {patients}" if data["patients_known"] else samples


def format_leak_label(data: Mapping[str, Any]) -> str:
    """Return the suffix that marks each score of a leaky split, or an empty string."""
    if not data["leaky"]:
        return ""
    return " (leaky split)" if "leaking_groups" in data else " (leaky split by slice)"


def format_test_openings(summary: Mapping[str, Any]) -> str:
    """Return a sentence with the number of test set evaluations. An external cohort has none."""
    if summary["kind"] == "evaluation":
        return ""
    opening_count = summary["test_opened"]
    frequency = "once" if opening_count == 1 else format_count(opening_count, "time")
    return f"The test set has been opened {frequency}."


def list_search_notes(summary: Mapping[str, Any]) -> list[str]:
    """Return notes on the stages of the search that failed or did not finish."""
    search = summary["search"]
    if not search:
        return []
    notes = []
    if unfinished_count := search["fixed_unfinished"]:
        notes.append(
            f"{format_count(unfinished_count, 'fixed member')} did not finish the last stage. "
            "Increase or omit --minutes to train all members to completion."
        )
    if search["failed"]:
        notes.append(f"{format_count(search['failed'], 'stage')} failed; see run.log for details.")
    unreached_scales = [stage["scale"] for stage in search["stages"] if stage["best_loss"] is None]
    if unreached_scales:
        notes.append(f"No candidate finished at {', '.join(unreached_scales)}.")
    return notes


def list_data_notes(data: Mapping[str, Any]) -> list[str]:
    """Return notes on the limitations of the data and its split."""
    notes = []
    if data["synthetic"]:
        notes.append("The scans are synthetic phantoms, so the scores do not apply to real MRI.")
    notes += _list_leakage_notes(data)
    if data["fold"]:
        fold_number, fold_count = data["fold"]
        notes.append(f"The test set is fold {fold_number} of {fold_count}.")
    for column, values in (data["held_out"] or {}).items():
        notes.append(f"The test set is the images whose {column} is {' or '.join(values)}.")
    if data["given_split_replaced"]:
        notes.append("The split provided with the data was not used.")
    shortcuts = [shortcut for shortcut in data["shortcuts"] if shortcut["warning"]]
    if shortcuts:
        accuracies = ", ".join(
            f"{shortcut['feature']} {shortcut['balanced_accuracy']:.0%}" for shortcut in shortcuts
        )
        notes.append(
            "The class can be predicted from non-anatomical features. Balanced accuracy: "
            f"{accuracies} (chance level {shortcuts[0]['chance']:.0%})."
        )
    for reason, sample_count in data["excluded"].items():
        samples = format_count(sample_count, data.get("unit", "image"))
        notes.append(f"{samples} excluded (listed in split.csv): {reason}.")
    return notes


def _list_leakage_notes(data: Mapping[str, Any]) -> list[str]:
    notes = []
    if "leaking_groups" in data:
        notes.append(
            "LEAKY: this run keeps the split of an earlier version, which has "
            f"{format_count(data['leaking_groups'], 'patient')} in more than one split, so its "
            "scores are inflated. Repeat the run with a new --out."
        )
    elif data["leaky"]:
        notes.append(
            "LEAKY: the split is by slice, so patients and duplicates occur in more than one split "
            "and all scores are inflated. Use it only to compare with papers that split by slice."
        )
    elif not data["patients_known"]:
        notes.append(
            "Patients are unknown. Similar slices were kept in one split, but one patient may "
            "still be in several splits, which inflates the scores. If possible, provide a "
            "'patient' column or set data.patient_pattern."
        )
    if source := INFERRED_PATIENT_SOURCES.get(data["patients_from"]):
        notes.append(
            f"Patient IDs were inferred from {source}, so one patient may still be in several "
            "splits."
        )
    elif data.get("patients_guessed"):
        notes.append(
            "Some patient IDs were inferred, so one patient may still be in several splits."
        )
    return notes
