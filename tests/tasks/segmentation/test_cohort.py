from support import read_csv
from volume_files import write_case

import bubblenet
from bubblenet.experiment.training_patients import SAME_ID_REASON


def test_evaluate_excludes_new_scan_of_training_patient(stored_runs_directory, tmp_path):
    run_directory = stored_runs_directory / "segment-finished"
    rows = read_csv(run_directory / "split.csv")
    training_patient = next(row["group"] for row in rows if row["split"] == "train")
    cohort_directory = tmp_path / "cohort"
    write_case(cohort_directory, training_patient, seed=50)
    write_case(cohort_directory, "case90", seed=51)
    result = bubblenet.evaluate(
        run_directory, cohort_directory, out=tmp_path / "out", settings={"report.figures": False}
    )
    assert result.summary["data"]["excluded"] == {SAME_ID_REASON: 1}
