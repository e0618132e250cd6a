"""The order-independent accumulation of updates."""

import math
import weakref

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from fedids_common.plan import Plan, compute_max_site_weight
from fedids_common.planning.presets import make_plan
from fedids_common.strategies import STRATEGIES
from fedids_common.strategies.base import Global
from fedids_common.updates.update import Update
from fedids_server.aggregation.accumulator import ExactSum, UpdateAccumulator


def sum_exactly(terms):
    exact_sum = ExactSum()
    for term in terms:
        exact_sum.add(term)
    return exact_sum.get_total()


@given(arrays(float, (6, 3), elements=st.floats(-1e44, 1e44)), st.permutations(range(6)))
def test_exact_sum_is_independent_of_order(terms, order):
    assert sum_exactly(terms).tobytes() == sum_exactly(terms[order]).tobytes()
    assert sum_exactly(terms).tolist() == pytest.approx(list(map(math.fsum, terms.T)), 1e-12, 1e-15)


@pytest.mark.parametrize("name", ["fedavg", "fedavgm", "fedadam", "fedprox", "fednova", "scaffold"])
def test_update_is_released_after_accumulation(name):
    strategy, parameters = STRATEGIES[name], np.ones(4, np.float32)
    accumulator = UpdateAccumulator(
        strategy, Plan(), Global(0 * parameters, strategy.create_zero_exchanges(4))
    )
    accumulator.add("north", Update(parameters, 10, strategy.create_zero_exchanges(4)))
    reference = weakref.ref(parameters)
    del parameters
    assert reference() is None
    assert (accumulator.finish(1)[0].parameters > 0).all()


@pytest.mark.parametrize(
    ("rows", "shares"),
    [([100, 200, 300, 400], [0.1, 0.2, 0.3, 0.4]), ([100, 200, 4000], [0.2, 0.4, 0.4])],
)
def test_sites_are_weighted_by_rows_up_to_two_fifths(rows, shares):
    plan, deltas = (
        make_plan(most_rows=compute_max_site_weight(rows)),
        np.eye(len(rows), dtype=np.float32),
    )
    accumulator = UpdateAccumulator(STRATEGIES["fedavg"], plan, Global(0 * deltas[0]))
    for delta, count in zip(deltas, rows, strict=True):
        accumulator.add(str(count), Update(delta, count))
    assert accumulator.finish(len(rows))[0].parameters == pytest.approx(shares)
