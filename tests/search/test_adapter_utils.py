import math

import pytest

from bubblenet.search import Choice, Ordinal
from bubblenet.search.adapter_utils import create_index_dimension, extrapolate_loss


def test_index_dimension_is_ordinal_only_for_numbers():
    assert create_index_dimension([64, 16, 32.0]) == Ordinal([1, 2, 0])
    assert create_index_dimension([64, None, 32]) == Choice([0, 1, 2])


@pytest.mark.parametrize(
    ("loss", "reference_losses", "expected"),
    [
        (3.0, [], 3.0),
        (3.0, [(2.0, 1.0), (2.5, 1.0), (2.0, 0.0), (math.inf, 0.0)], 1.5),
        (0.5, [(0.4, 2.4)], 2.5),
        (1.5, [(2.0, 1.0)], 1.0),
        (math.inf, [(2.0, 1.0)], math.inf),
    ],
    ids=["no-references", "decreasing", "increasing", "clipped-at-best", "failed"],
)
def test_extrapolate_loss_adds_median_change(loss, reference_losses, expected):
    assert extrapolate_loss(loss, reference_losses) == expected
