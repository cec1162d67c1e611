"""Single moves with scripted random draws, compared with each method's equations.

Unless a test says otherwise, the agent is at X = 0.2, the best position is 0.6, t/T = 0.25 and
a = 1.5.
"""

import copy
import pickle
from math import cos, exp, pi, sin, sqrt

import numpy as np
import pytest

from bubblenet.errors import InputError
from bubblenet.search import Float, Space, create
from bubblenet.search.registry import BUILTIN_SEARCHERS, is_swarm
from bubblenet.search.swarms.cwoa import apply_logistic_map, apply_sine_map
from bubblenet.search.swarms.levy import LevyFlight

SWARM_NAMES = list(filter(is_swarm, BUILTIN_SEARCHERS))
LEVY_SIGMA = 0.6965745  # Mantegna's scale for beta = 1.5.


class ScriptedGenerator:
    """A fake `numpy.random.Generator`. Each call returns the next draw, broadcast to `size`."""

    def __init__(self, *draws):
        self.draws = list(draws)

    def random(self, size=()):
        return np.broadcast_to(self.draws.pop(0), size)

    standard_normal = random

    def integers(self, _, size):
        return self.random(size)


def create_swarm(name, progress=0.25, points=((0.6,), (0.4,), (0.3,), (0.2,)), **settings):
    """Create a swarm whose agents are at `points`, with the losses 1, 2, 3 and so on."""
    space = Space({f"x{index}": Float(0, 1) for index in range(len(points[0]))})
    swarm = create(name, space, budget=1, seed=0, population=len(points), **settings)
    for loss, point in enumerate(points, start=1):
        swarm.tell(swarm.adopt(dict(zip(space, point, strict=True))), loss)
    swarm.budget = len(points) / progress
    return swarm


def compute_move(swarm, *draws, agent=3):
    """Return the agent's move as a `pytest.approx`, and check that it consumed all `draws`."""
    swarm.rng = ScriptedGenerator(*draws)
    point = swarm.propose_moves(np.array([agent]))[0]
    assert not swarm.rng.draws
    return pytest.approx(point[0] if len(point) == 1 else point.tolist())


def ask_with_draws(swarm, *draws):
    swarm.rng = ScriptedGenerator(*draws)
    return swarm.ask()


def stack_leader_draws(*draws):
    return np.reshape(draws, (3, 1, 1))


def test_woa_move_matches_equations():
    woa = create_swarm("woa")
    # The draws are for A, C, l, p and the random agent.
    assert compute_move(woa, 0.6, 0.7, 0.6, 0.4, 1) == 0.6 - 0.3 * abs(1.4 * 0.6 - 0.2)
    assert compute_move(woa, 0.9, 0.7, 0.6, 0.4, 1) == 0.4 - 1.2 * abs(1.4 * 0.4 - 0.2)
    assert compute_move(woa, 0.6, 0.7, 0.6, 0.5, 1) == 0.4 * exp(0.2) * cos(0.4 * pi) + 0.6


def test_woa_selects_target_per_dimension():
    woa = create_swarm("woa", points=[(0.6, 0.6), (0.4, 0.4), (0.3, 0.3), (0.2, 0.2)])
    assert compute_move(woa, [0.6, 0.9], 0.7, 0.6, 0.4, 1) == [0.408, -0.032]


def test_cwoa_draws_coefficients_from_logistic_map():
    cwoa = create_swarm("cwoa")
    cwoa._chaotic_state = 0.2  # The sequence continues 0.64, 0.9216, 0.28901376 and p = 0.8219.
    phase = 2 * 0.28901376 - 1
    assert compute_move(cwoa, 1) == 0.4 * exp(phase) * cos(2 * pi * phase) + 0.6
    cwoa._chaotic_state = 0.05  # The sequence continues 0.19, 0.6156, 0.9465 and p = 0.2024.
    assert compute_move(cwoa, 1) == 0.6 + 0.93 * abs(2 * 0.6156 * 0.6 - 0.2)


def test_cwoa_chaos_option_restricts_map_to_p():
    cwoa = create_swarm("cwoa", chaos="p")
    cwoa._chaotic_state = 0.1  # p = 0.36
    assert compute_move(cwoa, 0.6, 0.7, 0.6, 1) == 0.6 - 0.3 * abs(1.4 * 0.6 - 0.2)


@pytest.mark.parametrize("state", [0.0, 0.25, 0.5, 0.75, 1.0])
def test_cwoa_reseeds_sequence_at_fixed_point(state):
    cwoa = create_swarm("cwoa")
    cwoa._chaotic_state = state
    assert len(set(cwoa._draw_chaotic_values((50,)))) == 50


def test_dcwoa_switches_map_after_five_stalled_iterations():
    dcwoa = create_swarm("dcwoa")
    maps = []
    for _ in range(10):
        for _ in range(dcwoa.population):
            dcwoa.tell(dcwoa.ask(), 9)
        maps.append(dcwoa.chaotic_map)
    assert maps == [apply_logistic_map] * 4 + [apply_sine_map] * 5 + [apply_logistic_map]


def test_dcwoa_draws_coefficients_from_sine_map():
    dcwoa = create_swarm("dcwoa")
    dcwoa.chaotic_map = apply_sine_map
    dcwoa._chaotic_state = 0.1
    second_draw = sin(pi * sin(pi * 0.1))  # For C.
    assert sin(pi * sin(pi * second_draw)) > 0.5  # p
    phase = 2 * sin(pi * second_draw) - 1
    assert compute_move(dcwoa, 1) == 0.4 * exp(phase) * cos(2 * pi * phase) + 0.6


def test_gwo_move_matches_equations():
    # A = 0.3, -0.3, 1.2 and C = 1.4, 1, 0.2
    X1 = 0.6 - 0.3 * abs(1.4 * 0.6 - 0.2)
    X2 = 0.4 + 0.3 * abs(1.0 * 0.4 - 0.2)
    X3 = 0.3 - 1.2 * abs(0.2 * 0.3 - 0.2)
    draws = [stack_leader_draws(0.6, 0.4, 0.9), stack_leader_draws(0.7, 0.5, 0.1)]
    assert compute_move(create_swarm("gwo"), *draws) == (X1 + X2 + X3) / 3


def test_sca_move_matches_equations():
    sca = create_swarm("sca")
    assert compute_move(sca, 0.1, 0.7, 0.4) == 0.2 + 1.5 * sin(0.2 * pi) * abs(1.4 * 0.6 - 0.2)
    assert compute_move(sca, 0.1, 0.7, 0.5) == 0.2 + 1.5 * cos(0.2 * pi) * abs(1.4 * 0.6 - 0.2)


def test_adscfgwo_move_matches_equations():
    swarm = create_swarm("adscfgwo")
    draws = [stack_leader_draws(0.6, 0.4, 0.9), 0.7, 0.1, 0.8]  # For A, C, r2 and r3. r4 follows.

    def compute_wolf_move(x):
        D = abs(1.4 * (0.6 / 2 + 0.4 / 3 + 0.3 / 6) - x)
        return ((0.6 - 0.3 * D) + (0.4 + 0.3 * D) + (0.3 - 1.2 * D)) / 3

    r1 = 1.5 * 0.75
    sine_move = 0.2 + r1 * sin(0.2 * pi) * abs(1.6 * 0.6 - 0.2)
    cosine_move = 0.4 + r1 * cos(0.2 * pi) * abs(1.6 * 0.6 - 0.4)
    assert compute_move(swarm, *draws, 0.4) == sine_move
    assert compute_move(swarm, *draws, 0.5) == compute_wolf_move(0.2)
    assert compute_move(swarm, *draws, 0.4, agent=1) == compute_wolf_move(0.4)
    assert compute_move(swarm, *draws, 0.5, agent=1) == cosine_move


def test_adscfgwo_adds_explorers_after_three_stalled_iterations():
    swarm = create_swarm("adscfgwo", progress=1)
    fractions = []
    for loss in (9, 9, 9, 0):
        for _ in range(swarm.population):
            swarm.tell(swarm.ask(), loss)
        fractions.append(swarm.explorer_fraction)
    assert fractions == pytest.approx([0.3, 0.3, 0.7, 0.3])


def test_levy_flight_matches_mantegna_formula():
    steps = LevyFlight(1.5).draw_steps(ScriptedGenerator(2.0, -8.0), (1,))
    assert steps == pytest.approx([LEVY_SIGMA * 2 / 4])


def test_mpa_move_matches_equations_in_each_phase():
    draws = [0.5, 2.0, 8.0, 0.7] + [0] * 6  # RB, u, v and R, then an unused FADs move.
    RL = 0.05 * LEVY_SIGMA * 2 / 4
    early, middle, late = (create_swarm("mpa", progress) for progress in (0.25, 0.5, 0.75))
    assert compute_move(early, *draws) == 0.2 + 0.5 * 0.7 * 0.5 * (0.6 - 0.5 * 0.2)
    assert compute_move(middle, *draws, agent=1) == 0.4 + 0.5 * 0.7 * RL * (0.6 - RL * 0.4)
    assert compute_move(middle, *draws) == 0.6 + 0.5 * 0.5**1 * 0.5 * (0.5 * 0.6 - 0.2)
    assert compute_move(late, *draws) == 0.6 + 0.5 * 0.25**1.5 * RL * (RL * 0.6 - 0.2)


def test_mpa_applies_fads_move_after_rejecting_worse_point():
    mpa = create_swarm("mpa")
    mpa.tell(mpa.ask(), 9)
    mpa.budget = 10  # CF = 0.5
    draws = [1, 1, 1, 1, 0.1, 0.8, 0.5, 1, 3]  # An unused phase move, U, R, r and two agents.
    assert compute_move(mpa, *draws, 0.1, agent=0) == 0.6 + 0.5 * 0.8
    assert compute_move(mpa, *draws, 0.3, agent=0) == 0.6 + (0.2 * 0.5 + 0.5) * (0.4 - 0.2)


def test_aso_move_matches_equations():
    aso = create_swarm("aso")
    aso.velocities[3] = 0.1
    # The K = 3 neighbours are at 0.6, 0.4 and 0.3, and their centroid is 0.2333 away. The distance
    # ratios 1.71, 0.86 and 0.43 are all outside the bounds of h.
    h_min = 1.1 + 0.1 * sin(pi / 8)
    forces = [0.75**3 * (6 * h**-7 - 12 * h**-13) for h in (1.24, h_min, h_min)]
    force = 50 * (0.9 * forces[0] + 0.8 * forces[1] + 0.7 * forces[2]) + 0.2 * (0.6 - 0.2)
    mass = exp(-1) / (1 + exp(-1 / 3) + exp(-2 / 3) + exp(-1))
    assert compute_move(aso, 0.9, 0.8, 0.7, 0.5) == 0.2 + 0.5 * 0.1 + exp(-5) * force / mass


def test_aso_stores_updated_velocity():
    aso = create_swarm("aso")
    aso.velocities[0] = 0.2
    ask_with_draws(aso, 0, 0, 0, 0.5)  # With zero draws, no force acts on the leader.
    assert aso.velocities[0] == pytest.approx([0.1])


def test_hho_move_matches_equations():
    hho = create_swarm("hho")

    def compute_hho_move(r0, q=0, r=0):
        # The last draws are r1 to r5, and the random agent.
        return compute_move(hho, r0, q, r, 0.3, 0.8, 0.1, 0.5, 0.25, 1)

    # E = 1.2, 0.6 or 0.3, J = 1.5, and the mean position is 0.375.
    assert compute_hho_move(0.9, q=0.5) == 0.4 - 0.3 * abs(0.4 - 2 * 0.8 * 0.2)
    assert compute_hho_move(0.9, q=0.4) == (0.6 - 0.375) - 0.1 * 0.5
    assert compute_hho_move(0.7, r=0.5) == (0.6 - 0.2) - 0.6 * abs(1.5 * 0.6 - 0.2)
    assert compute_hho_move(0.6, r=0.5) == 0.6 - 0.3 * abs(0.6 - 0.2)
    assert compute_hho_move(0.7, r=0.4) == 0.6 - 0.6 * abs(1.5 * 0.6 - 0.2)
    assert compute_hho_move(0.6, r=0.4) == 0.6 - 0.3 * abs(1.5 * 0.6 - 0.375)


def test_hho_retries_rejected_dive_once():
    hho = create_swarm("hho")
    dive_draws = [0.7, 0, 0.4, 0, 0, 0, 0, 0.25, 1]
    hho.tell(ask_with_draws(hho, *dive_draws), 9)
    Y = 0.6 - 0.6 * abs(1.5 * 0.6 - 0.6)
    Z = Y + 0.9 * 0.01 * LEVY_SIGMA * 2 / 4
    assert compute_move(hho, *dive_draws, 2.0, 8.0, 0.9, agent=0) == Z
    hho.rng = np.random.default_rng(0)
    *_, second_dive = (hho.ask() for _ in range(4))
    hho.tell(second_dive, 9)
    assert hho.positions[0] == 0.6
    assert hho._rejected_dives == {}


def test_boa_move_matches_equations():
    boa = create_swarm("boa")
    fragrance = 0.01 * 4**0.15
    assert compute_move(boa, 0.5, 1, 0, 0.7) == 0.2 + (0.25 * 0.6 - 0.2) * fragrance
    assert compute_move(boa, 0.5, 1, 0, 0.8) == 0.2 + (0.25 * 0.4 - 0.3) * fragrance


def test_bat_move_matches_equations():
    bat = create_swarm("bat")
    bat.velocities[3] = 0.1
    bat.pulse_rates[3] = 0.5
    bat.loudness[:] = [1, 1, 2, 2]
    assert compute_move(bat, 0.3, 0.4, 0.6) == 0.2 + 0.1 + (0.2 - 0.6) * 0.6
    assert compute_move(bat, 0.3, 0.6, 0.6) == 0.6 + 0.2 * 1.5


@pytest.mark.parametrize(
    ("loss", "draw", "is_accepted"), [(0, 0.3, True), (0, 0.5, False), (9, 0, False)]
)
def test_bat_accepts_better_point_if_draw_is_below_loudness(loss, draw, is_accepted):
    bat = create_swarm("bat")
    bat.loudness[:] = 0.4
    bat.velocities[0] = 0.1
    initial_pulse_rate = bat.pulse_rates[0]
    bat.tell(ask_with_draws(bat, 0.3, 0, 0, draw), loss)
    if is_accepted:
        expected = (0.7, 0.36, initial_pulse_rate * (1 - exp(-0.9 * 2)))
    else:
        expected = (0.6, 0.4, initial_pulse_rate)
    assert (bat.positions[0, 0], bat.loudness[0], bat.pulse_rates[0]) == pytest.approx(expected)


def test_firefly_move_matches_equations():
    firefly = create_swarm("firefly", points=[(0.6, 0.1), (0.4, 0.5), (0.3, 0.5)])
    x = np.array([0.3, 0.5])
    for attractor, draw in (((0.6, 0.1), 0.6), ((0.4, 0.5), 0.3)):
        r = sqrt(sum((attractor - x) ** 2))
        x = x + exp(-(r**2)) * (attractor - x) + 0.97 * (draw - 0.5)
    assert compute_move(firefly, 0.6, 0.3, 0, agent=2) == x.tolist()
    assert compute_move(firefly, 0.6, agent=0) == [0.6 + 0.097, 0.1 + 0.097]


def test_ga_applies_selection_crossover_and_mutation():
    ga = create_swarm("ga", points=[(0.6,) * 3, (0.4,) * 3, (0.3,) * 3, (0.2,) * 3])
    tournaments = [[[3], [1]], [[2], [3]]]  # The lower rank of each pair is selected.
    assert compute_move(ga, *tournaments, 1, 0.7, [0.3, 0.4, 0.4], 0.9) == [0.9, 0.4, 0.3]
    assert compute_move(ga, *tournaments, 1, 0.8, 0.4, 0.9) == [0.4, 0.4, 0.4]


def test_ga_retains_best_solutions_as_parents():
    ga = create_swarm("ga")
    for loss in (9, 2.5):
        ga.tell(ga.ask(), loss)
    assert [leader.loss for leader in ga.leaders] == [1, 2, 2.5, 3]


@pytest.mark.parametrize("name", SWARM_NAMES)
def test_propose_moves_changes_only_random_state(name):
    space = Space({f"x{index}": Float(0, 1) for index in range(3)})
    swarm = create(name, space, budget=100, seed=0)
    for index in range(35):
        candidate = swarm.ask()
        swarm.tell(candidate, None if index % 7 == 0 else candidate.point.sum() - 2)

    def serialize_state():
        random_state_names = ("rng", "_chaotic_state")
        state = {key: value for key, value in vars(swarm).items() if key not in random_state_names}
        return pickle.dumps(copy.deepcopy(state))

    expected_state = serialize_state()
    points = swarm.propose_moves(np.arange(300) % swarm.population)
    assert serialize_state() == expected_state
    assert points.shape == (300, 3)
    assert np.isfinite(points).all()
    assert len(np.unique(points, axis=0)) > 100


@pytest.mark.parametrize(("synchronous", "expected"), [(False, [0, 0, 0, 0]), (True, [1, 1, 1, 0])])
def test_synchronous_option_defers_leader_update_to_iteration_end(synchronous, expected):
    swarm = create_swarm("woa", synchronous=synchronous)
    leader_losses = []
    for loss in (0, 9, 9, 9):
        swarm.tell(swarm.ask(), loss)
        leader_losses.append(swarm.leaders[0].loss)
    assert leader_losses == expected


def test_swarm_routes_results_to_agents_with_more_workers_than_agents():
    swarm = create_swarm("boa")  # Its steps are short enough to identify each agent.
    initial_positions = swarm.positions.copy()
    for candidate in [swarm.ask() for _ in range(11)]:
        swarm.tell(candidate, 5)
    assert swarm.positions == pytest.approx(initial_positions, abs=0.02)


@pytest.mark.parametrize(
    ("name", "setting", "value"),
    [
        ("woa", "population", 1),
        ("woa", "population", 2.5),
        ("cwoa", "chaos", "A"),
        ("mpa", "fads", 1.5),
        ("hho", "levy", 2),
        ("bat", "max_frequency", -1),
        ("ga", "mutation", "high"),
    ],
)
def test_swarm_rejects_invalid_setting(name, setting, value):
    with pytest.raises(InputError, match=f"{setting} must be .* got {value!r}"):
        create(name, Space(), budget=10, **{setting: value})
