"""The benchmark's arms, and the pairs of arms that are compared."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Arm:
    minutes: float
    is_baseline: bool = False
    backbone: str | None = "resnet18.a1_in1k"  # None selects bubblenet's default.


ARMS = {
    "stock": Arm(30, is_baseline=True),
    "tuned": Arm(30, is_baseline=True),
    "bubblenet-6": Arm(6, backbone="resnet18"),
    "bubblenet-15": Arm(15, backbone="resnet18"),
    "default-30": Arm(30, backbone=None),
}
DEFAULT_ARMS = ["stock", "tuned", "bubblenet-6", "bubblenet-15"]
COMPARED_ARMS = [("bubblenet-6", "stock"), ("bubblenet-15", "tuned")]
CURVE_MINUTES = [3, 6, 10, 15, 20, 30]  # The last value is a baseline's time limit.


class ArmFailedError(Exception):
    """An arm produced no valid result. The remaining arms can still run."""
