"""The robust strategies, on small worked examples and against Byzantine sites."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from fedids_common.plan import Plan
from fedids_common.planning.presets import make_plan
from fedids_common.strategies import STRATEGIES
from fedids_common.strategies.base import Global
from fedids_common.updates.update import Update
from fedids_flows.reading import read_flows
from fedids_server.aggregation.accumulator import UpdateAccumulator
from support.attacks import STRONGEST_ATTACK, AttackScenario

ROBUST = ["median", "trimmed-mean", "multi-krum"]


def combine_vectors(name, vectors, rows=None):
    vectors = np.array(vectors, np.float32)
    accumulator = UpdateAccumulator(STRATEGIES[name], Plan(hostile=0.2), Global(0 * vectors[0]))
    for site, vector in enumerate(vectors):
        accumulator.add(str(site), Update(vector, rows[site] if rows else 10))
    return accumulator.finish(len(vectors))[0].parameters


@pytest.mark.parametrize(
    ("name", "expected"),
    [("median", [2, 1]), ("trimmed-mean", [3, 2]), ("multi-krum", [2.25, 3.5])],
)
def test_outlier_with_most_rows_is_ignored(name, expected):
    vectors = [[0, 0], [1, 1], [2, 5], [6, 8], [100, -100]]
    assert combine_vectors(name, vectors, [10, 10, 10, 10, 10**6]).tolist() == expected


@pytest.mark.parametrize("name", ROBUST)
def test_one_or_two_updates_are_averaged(name):
    assert combine_vectors(name, [[1, 2]]).tolist() == [1, 2]
    assert combine_vectors(name, [[1, 2], [3, 6]]).tolist() == [2, 4]


@pytest.mark.parametrize("name", ROBUST)
@given(
    honest=arrays(np.float32, (8, 3), elements=st.floats(-1, 1, width=32)),
    hostile=arrays(np.float32, (2, 3), elements=st.floats(-(2**99), 2**99, width=32)),
)
def test_assumed_byzantine_fraction_has_bounded_effect(name, honest, hostile):
    result = combine_vectors(name, [*hostile, *honest])
    assert result.dtype == np.float32
    # Krum may select a Byzantine update, but only one about as near the rest as an honest one.
    assert np.abs(result).max() <= (3 if name == "multi-krum" else 1)


@pytest.fixture(scope="module")
def measure_accuracy(real_data):
    flows = read_flows([real_data / "iot23/iot23-10k.csv"])
    plan = make_plan(rounds=8, epochs=2, guards=False)
    return lambda attack="", count=0, **settings: AttackScenario((), attack, count).run(
        flows, plan.with_overrides(**settings)
    )["accuracy"]


def test_robust_strategies_withstand_attack_that_breaks_fedavg(measure_accuracy):
    baseline = measure_accuracy(strategy="fedavg")
    assert measure_accuracy(STRONGEST_ATTACK, 4, strategy="fedavg") < baseline - 0.1
    for name in ROBUST:
        assert measure_accuracy(STRONGEST_ATTACK, 4, strategy=name) > baseline - 0.01, name


@pytest.mark.parametrize("fraction", [1, 0.1])
def test_out_of_bounds_site_costs_under_two_points(measure_accuracy, fraction):
    settings = {"fraction": fraction, "rounds": round(4 / fraction)}
    assert (
        measure_accuracy("beyond the limits", 1, **settings) > measure_accuracy(**settings) - 0.02
    )
