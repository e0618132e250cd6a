"""Each strategy against worked examples of its published update rule."""

import numpy as np
import pytest

from fedids_common.plan import Plan
from fedids_common.strategies import STRATEGIES
from fedids_common.strategies.base import Global, Trained
from fedids_common.strategies.fednova import count_local_steps
from fedids_common.tensors import compute_l2_norm
from fedids_common.training.architecture import Architecture
from fedids_common.training.optimiser import Optimiser
from fedids_common.training.trainer import get_shared_trainer
from fedids_common.training.training_task import TrainingTask
from fedids_common.updates.update import Update
from fedids_server.aggregation.accumulator import UpdateAccumulator

SGD = Plan(optimiser="SGD")


def to_vector(*values):
    return np.array(values, np.float32)


def assert_float32_close(actual, *expected):
    assert actual.dtype == np.float32
    assert actual.tolist() == pytest.approx(expected, abs=1e-5)


def make_sgd_trainer(start, gradient, steps=2, rate=0.1, momentum=0.0):
    """Return a function that runs SGD from `start` on a loss with a constant `gradient`."""

    def run_sgd(pull=0.0, offset=None):
        parameters, velocity = start, 0
        for _ in range(steps):
            corrected = gradient + pull * parameters + (0 if offset is None else offset)
            velocity = momentum * velocity + corrected
            parameters = parameters - rate * velocity
        return Trained(parameters, steps, rate)

    return run_sgd


def aggregate_updates(name, plan, model, *updates, population=2):
    accumulator = UpdateAccumulator(STRATEGIES[name], plan, model)
    for site, update in enumerate(updates):
        accumulator.add(str(site), update)
    return accumulator.finish(population)[0]


def run_site_hooks(name, plan, model, kept, train):
    strategy = STRATEGIES[name]
    return strategy.after(plan, model, kept, train(*strategy.before(plan, model, kept)))


def test_fedavg_weights_updates_by_row_count():
    updates = Update(to_vector(0, 4), 10), Update(to_vector(4, 0), 30)
    assert_float32_close(
        aggregate_updates("fedavg", SGD, Global(to_vector(9, 9)), *updates).parameters, 3, 1
    )


def test_fedavgm_accumulates_velocity():
    plan = SGD.with_overrides(server_momentum=0.5)
    model = aggregate_updates("fedavgm", plan, Global(to_vector(1, 1)), Update(to_vector(0, 3), 10))
    assert_float32_close(model.parameters, 0, 3)
    # v = 0.5 * (1, -2) + (1, 0)
    assert_float32_close(
        aggregate_updates("fedavgm", plan, model, Update(to_vector(-1, 3), 10)).parameters, -1.5, 4
    )


def test_fedadam_starts_from_tau_squared_without_bias_correction():
    plan = SGD.with_overrides(server_momentum=0.9, server_rate=0.1)
    model = aggregate_updates(
        "fedadam", plan, Global(to_vector(0, 0)), Update(to_vector(1, -0.01), 10)
    )
    # m = (0.1, -0.001), v = (0.01000099, 0.00000199), and the roots are 0.100005 and 0.00141067
    assert_float32_close(model.parameters, 0.0990050, -0.0414822)
    model = aggregate_updates("fedadam", plan, model, Update(model.parameters, 10))
    # m = (0.09, -0.0009), and the roots of 0.99 v are 0.0995037 and 0.00140360
    assert_float32_close(model.parameters, 0.0990050 + 0.0895490, -0.0414822 - 0.0374438)


def test_fedprox_pulls_towards_global_model():
    start = to_vector(1, -2)
    train = make_sgd_trainer(start, to_vector(1, 2))
    local = run_site_hooks("fedprox", SGD.with_overrides(proximal=5), Global(start), {}, train)
    # The first step moves by (-0.1, -0.2); the second has the gradient (1, 2) + 5 * that.
    assert_float32_close(local.parameters, 0.85, -2.3)


@pytest.mark.parametrize(
    ("momentum", "expected"),
    [
        (0, 2.5 * (0.25 * 1 / 1 + 0.75 * 6 / 3)),  # 1 and 3 steps, on average 2.5
        (0.5, 3.4375 * (0.25 * 1 / 1 + 0.75 * 6 / 4.25)),  # 3 steps have weight 1.75 + 1.5 + 1
    ],
)
def test_fednova_normalizes_deltas_by_step_count(momentum, expected):
    plan = SGD.with_overrides(epochs=1, batch_size=10, momentum=momentum)
    updates = Update(to_vector(2), 10), Update(to_vector(7), 30)
    assert_float32_close(
        aggregate_updates("fednova", plan, Global(to_vector(1)), *updates).parameters, 1 + expected
    )


@pytest.mark.parametrize("rows", [5, 63, 64, 65, 66, 129])
def test_fednova_step_count_matches_trainer(rows):
    trainer = get_shared_trainer(Architecture("mlp", 2, (2,), 2, 0), Optimiser("SGD", 0), "cpu")
    rng = np.random.default_rng(0)
    task = TrainingTask(rng.random((rows, 2), np.float32), np.arange(rows) % 2, 2, 64, 0.1, rng)
    step_count = trainer.fit(trainer.model_spec.get_initial_weights(), task).steps
    assert count_local_steps(SGD.with_overrides(epochs=2, batch_size=64), rows) == step_count


def run_scaffold_site(plan, momentum=0.0):
    model = Global(to_vector(1, 1), {"control": to_vector(0.5, 0)})
    train = make_sgd_trainer(model.parameters, to_vector(2, -1), momentum=momentum)
    return run_site_hooks("scaffold", plan, model, {"control": to_vector(1, 1)}, train)


@pytest.mark.parametrize("optimiser", ["SGD", "Adam"])
def test_scaffold_corrects_drift_and_estimates_site_gradient(optimiser):
    local = run_scaffold_site(Plan(optimiser=optimiser))
    assert_float32_close(
        local.parameters, 0.7, 1.4
    )  # two steps of 0.1 along (2, -1) - (1, 1) + (0.5, 0)
    assert_float32_close(local.kept["control"], 2, -1)
    assert_float32_close(local.extra["control"], 1, -2)


def test_scaffold_estimates_same_gradient_with_momentum():
    assert_float32_close(
        run_scaffold_site(SGD.with_overrides(momentum=0.9), momentum=0.9).kept["control"], 2, -1
    )


def test_scaffold_clips_and_keeps_control_change():
    local = run_scaffold_site(SGD.with_overrides(update_limit=1))
    assert 0.99 < compute_l2_norm(local.extra["control"]) <= 1
    assert_float32_close(local.kept["control"] - local.extra["control"], 1, 1)


def test_scaffold_scales_server_control_by_participation():
    updates = [Update(to_vector(y), 10, {"control": to_vector(c)}) for y, c in ((2, 1), (4, 3))]
    model = Global(to_vector(1), {"control": to_vector(0.5)})
    model = aggregate_updates(
        "scaffold", SGD.with_overrides(server_rate=0.5), model, *updates, population=8
    )
    assert_float32_close(model.parameters, 2)
    assert_float32_close(model.shared["control"], 0.5 + 2 / 8 * 2)
