import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bubblenet.errors import InputError
from bubblenet.search import Choice, Float, Int, Ordinal, Space

DETERMINISTIC = settings(derandomize=True, deadline=None, database=None, max_examples=100)
POINTS = st.lists(st.floats(-0.5, 1.5), min_size=4, max_size=4).map(np.array)


@st.composite
def generate_dimension(draw, when, is_finite):
    dimension_class = draw(st.sampled_from([Int, Ordinal, Choice, Float]))
    value_count = draw(st.integers(1, 4 if is_finite else 300))
    is_log = draw(st.booleans())
    if dimension_class in (Ordinal, Choice):
        return dimension_class([f"v{index}" for index in range(value_count)], when=when)
    low = draw(st.integers(1 if is_log else -50, 50))
    step = draw(st.integers(1, 7))
    high = low + (value_count - 1) * step + draw(st.integers(0, step - 1))
    if dimension_class is Int:
        return Int(low, high, is_log, step, when=when)
    scale = draw(st.sampled_from([1e-9, 0.1, 1 / 3, 1e6]))
    has_step = is_finite or draw(st.booleans())
    return Float(low * scale, high * scale, is_log, step * scale if has_step else None, when=when)


@st.composite
def generate_space(draw, is_finite=False):
    dimensions = {}
    for index in range(draw(st.integers(0, 4))):
        when = {}
        for name, parent in dimensions.items():
            if parent.value_count and parent.value_count < 10 and draw(st.booleans()):
                values = [parent.decode(coordinate) for coordinate in parent.compute_grid()]
                when[name] = draw(st.lists(st.sampled_from(values), min_size=1, unique=True))
        dimensions[f"p{index}"] = draw(generate_dimension(when, is_finite))
    return Space(dimensions)


@DETERMINISTIC
@given(generate_space(), POINTS)
def test_decode_returns_valid_configuration(space, point):
    params = space.decode(point[: len(space)])
    for name, dimension in space.items():
        is_active = all(params.get(parent) in values for parent, values in dimension.when.items())
        assert (name in params) == is_active
        if is_active and isinstance(dimension, Float):
            assert dimension.low <= params[name] <= dimension.high
            assert type(params[name]) is (int if isinstance(dimension, Int) else float)
            step_count = (params[name] - dimension.low) / dimension.step if dimension.step else 0
            assert step_count == pytest.approx(round(step_count), abs=1e-9)


@DETERMINISTIC
@given(generate_space(), POINTS)
def test_encode_inverts_decode(space, point):
    point = point[: len(space)]
    encoded = space.encode(space.decode(point))
    assert space.snap_points(encoded) == pytest.approx(space.snap_points(point))


@DETERMINISTIC
@given(generate_space(), POINTS, POINTS)
def test_snap_points_is_idempotent_and_vectorized(space, first_point, second_point):
    points = np.array([first_point, second_point])[:, : len(space)]
    snapped = space.snap_points(points)
    assert np.array_equal(snapped, [space.snap_points(point) for point in points])
    assert np.array_equal(space.snap_points(snapped), snapped)


@DETERMINISTIC
@given(generate_space(is_finite=True))
def test_space_count_matches_grid_and_keys(space):
    pairs = {
        (space.compute_key(point), tuple(space.decode(point).items()))
        for point in space.iterate_grid()
    }
    keys, configurations = map(set, zip(*pairs, strict=True))
    assert space.count() == len(pairs) == len(keys) == len(configurations)


@pytest.mark.parametrize(
    ("dimension", "values"),
    [
        (Int(1, 4), [1, 2, 3, 4]),
        (Int(0, 11, step=5), [0, 5, 10]),
        (Float(-0.3, 0.2, step=0.1), [-0.3, -0.2, -0.1, 0.0, 0.1, 0.2]),
        (Ordinal([8, 16, 32]), [8, 16, 32]),
    ],
)
def test_discrete_dimension_has_equal_width_bins(dimension, values):
    decoded = [dimension.decode(coordinate) for coordinate in (np.arange(120) + 0.5) / 120]
    assert decoded == np.repeat(values, 120 // len(values)).tolist()


def test_log_range_decodes_midpoint_to_geometric_mean():
    assert Float(1e-4, 1e-2, log=True).decode(0.5) == pytest.approx(1e-3)


def test_choice_distinguishes_equal_values_by_type():
    choice = Choice([1, 1.0, True])
    decoded = [choice.decode(choice.encode(value)) for value in choice.values]
    assert list(map(type, decoded)) == [int, float, bool]


def test_space_count_scales_to_many_conditions():
    switches = {f"on{index}": Choice([True, False]) for index in range(30)}
    levels = {f"level{index}": Int(1, 2, when={f"on{index}": [True]}) for index in range(30)}
    assert Space(switches | levels).count() == 3**30


def test_space_count_overflows_to_infinity():
    space = Space({f"f{index}": Choice([0, 1]) for index in range(2000)})
    assert space.count() == math.inf


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda: Float(1, 0), "low <= high, got low=1, high=0"),
        (lambda: Float(0, math.inf), "high must be a finite number, got inf"),
        (lambda: Float("1e-4", 1), "low must be a finite number, got '1e-4'"),
        (lambda: Float(0, 1, log=True), "log range requires low > 0"),
        (lambda: Float(0, 1, step=0), "step must be > 0"),
        (lambda: Int(0.5, 3), "low of an Int range must be an integer, got 0.5"),
        (lambda: Choice([]), "at least one"),
        (lambda: Choice("relu"), "must be a list"),
        (lambda: Choice({"relu", "tanh"}), "must be a list"),
        (lambda: Space(x=(0, 1)), "'x' must be"),
        (lambda: Space(x=Float(0, 1, when={"y": [1]}), y=Int(0, 1)), "listed before"),
        (lambda: Space(y=Choice(["sgd"]), x=Float(0, 1, when={"y": "sgd"})), "needs a list"),
        (lambda: Space(y=Choice(["sgd"]), x=Float(0, 1, when={"y": ["adam"]})), "'y' cannot be"),
        (lambda: Space(units=Int(1, 9)).encode({"unit": 3}), "Did you mean 'units'"),
        (lambda: Space(units=Int(1, 9)).encode({"units": 10}), "outside 1 to 9"),
        (lambda: Space(units=Int(1, 9)).encode({"units": 2.5}), "2.5 is not an integer"),
        (lambda: Space(units=Int(1, 9)).encode({"units": "3"}), "'units' cannot be"),
    ],
)
def test_space_rejects_invalid_input(invalid_call, message):
    with pytest.raises(InputError, match=message):
        invalid_call()
