"""The cost model of successive halving."""


def count_trials_per_rung(trial_count: float, rung_count: int, reduction: int) -> list[float]:
    """Return the expected number of trials that run at each rung, from the lowest.

    Each rung promotes 1/`reduction` of its trials, and at least one trial reaches every rung.

    Example:
        >>> count_trials_per_rung(18, 4, 3)
        [18.0, 6.0, 2.0, 1.0]
    """
    return [max(trial_count / reduction**rung, 1.0) for rung in range(rung_count)]
