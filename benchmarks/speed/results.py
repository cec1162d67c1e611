"""Save and load an arm's result: seed-N/ARM.json, and the test probabilities in ARM.npz."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bubblenet.files import write_text

MIN_PROBABILITY = 1e-8  # bubblenet writes eight decimals, so every arm gets this floor.
COMPARABILITY_KEYS = ("processor", "split", "scale")  # Paired results must agree on these.


@dataclass(frozen=True)
class Result:
    metadata: dict
    probabilities: np.ndarray  # Shape (curve point, image, class). The last point is the result.
    labels: np.ndarray
    patients: np.ndarray

    def compute_image_scores(self) -> np.ndarray:
        """Return correctness and log loss, with shape (curve point, image, 2)."""
        label_probabilities = self.probabilities[:, np.arange(len(self.labels)), self.labels]
        losses = -np.log(np.maximum(label_probabilities.astype(float), MIN_PROBABILITY))
        is_correct = self.probabilities.argmax(2) == self.labels
        return np.stack([is_correct, losses], axis=2)

    @property
    def times(self) -> list[float]:
        """The elapsed seconds at each curve point."""
        return [point["seconds"] for point in self.metadata["curve"]]

    @property
    def scores(self) -> np.ndarray:
        """The accuracy and log loss at each curve point."""
        return self.compute_image_scores().mean(1)


ResultsByArm = dict[str, dict[int, Result]]  # By arm, then by seed.


def save_result(output_directory: Path, result: Result) -> None:
    path = output_directory / f"seed-{result.metadata['seed']}" / f"{result.metadata['arm']}.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    np.savez_compressed(
        path.with_suffix(".npz"),
        probabilities=result.probabilities,
        labels=result.labels,
        patients=result.patients,
    )
    points = zip(result.metadata["curve"], result.scores.tolist(), strict=True)
    curve = [
        point | {"accuracy": accuracy, "log_loss": log_loss}
        for point, (accuracy, log_loss) in points
    ]
    metadata = json.loads(json.dumps(result.metadata | {"curve": curve}), parse_float=round_float)
    lines = (f" {json.dumps(key)}: {json.dumps(value)}" for key, value in metadata.items())
    # The JSON file marks the arm as complete, so it is written last.
    write_text(path, "{\n" + ",\n".join(lines) + "\n}\n")


def load_results(output_directory: Path) -> ResultsByArm:
    results_by_arm: ResultsByArm = {}
    for path in sorted(output_directory.glob("seed-*/*.json")):
        metadata = json.loads(path.read_text())
        with np.load(path.with_suffix(".npz")) as arrays:
            result = Result(metadata, **arrays)
        results_by_arm.setdefault(metadata["arm"], {})[metadata["seed"]] = result
    return results_by_arm


def find_mismatched_keys(metadata: dict, other_metadata: dict) -> list[str]:
    return [key for key in COMPARABILITY_KEYS if metadata[key] != other_metadata[key]]


def round_float(value: str | float) -> float:
    """Round to the six significant digits that saved results keep."""
    return float(f"{float(value):.6g}")
