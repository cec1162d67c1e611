"""A segmentation run that was started under earlier rules keeps its split and its labels."""

from fixtures.stored_runs import TASKS, run_task
from support import read_csv

RUN_NAME = "segment-interrupted"


def read_split_by_case(run_directory):
    return {row["case"]: row["split"] for row in read_csv(run_directory / "split.csv")}


def resume_and_check_split(stored_runs_directory, overrides):
    run_directory = stored_runs_directory / RUN_NAME
    expected_split = read_split_by_case(run_directory)
    _, _, settings, _ = TASKS["segment"]
    result = run_task(
        stored_runs_directory, "segment", "interrupted", settings=settings | overrides
    )
    assert read_split_by_case(run_directory) == expected_split
    assert (run_directory / "identifiers.json").exists()
    return result


def test_split_cases_marks_stored_split_leaky_when_patient_spans_splits(stored_runs_directory):
    split_by_case = read_split_by_case(stored_runs_directory / RUN_NAME)
    case_by_split = {split: case for case, split in split_by_case.items()}
    # This assigns one training case and one test case to the same patient.
    pattern = rf"(?=(?:{case_by_split['train']}|{case_by_split['test']})/)case|case\d+"
    result = resume_and_check_split(stored_runs_directory, {"data.patient_pattern": pattern})
    assert result.summary["data"]["leaky"] is True


def test_split_cases_keeps_stored_split_when_mask_labels_change(stored_runs_directory):
    result = resume_and_check_split(stored_runs_directory, {"data.mask_labels": "decathlon"})
    assert result.summary["data"]["leaky"] is False
