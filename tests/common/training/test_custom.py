import pytest
from torch import nn

from fedids import FedidsError, train
from fedids.api.planning import build_plan
from fedids_common.training.architecture import Architecture
from fedids_common.training.model_spec import ModelSpec
from fedids_flows.datasets.synthetic import generate_flows
from support.training_tasks import FunctionModule, build_gru_network

FLOWS = generate_flows(1500, 1)


def train_gru():
    return train(FLOWS, network=build_gru_network, clients=2, rounds=4)


@pytest.fixture(scope="module")
def detector():
    return train_gru()


def test_custom_network_learns(detector):
    assert detector.metrics["accuracy"] > 0.8


def test_custom_network_training_is_deterministic(detector):
    assert detector.predict(FLOWS).equals(train_gru().predict(FLOWS))


def test_saved_custom_network_runs_without_its_code(detector, fedids, tmp_path):
    detector.save(tmp_path / "model.fedids")
    FLOWS.write_parquet(tmp_path / "flows.parquet")
    process = fedids("evaluate", "model.fedids", "flows.parquet", "--json")
    assert str(detector.evaluate(FLOWS)["accuracy"]) in process.stdout


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, linear: linear(x).cumsum(1), "cannot hold the network's cumsum"),
        (lambda x, linear: linear(x) if x.sum() > 0 else -linear(x), "reading or setting"),
        (lambda x, linear: linear(x) * len(x), "different logits after export"),
        (lambda x, linear: linear(x)[:, :1], "does not give 2 logits"),
        (lambda x, linear: (x @ x.transpose(0, 1)) @ linear(x), "size per row .* is not fixed"),
        (lambda x, linear: x[:, :2] + linear.bias, "never uses layers.0.weight"),
    ],
)
def test_invalid_network_is_rejected_before_first_round(function, message):
    def build_network(input_width, class_count):
        return FunctionModule(function, nn.Linear(input_width, class_count))

    with pytest.raises(FedidsError, match=message):
        train(generate_flows(200, 1), network=build_network, clients=1, on_round=pytest.fail)


def test_oversized_network_is_rejected_before_allocation():
    def build_network(input_width, class_count, *, width=8):
        return nn.Sequential(nn.Linear(input_width, width), nn.Linear(width, class_count))

    plan = build_plan(network=build_network, width=10**12)
    with pytest.raises(FedidsError, match="over the limit"):
        ModelSpec(Architecture.from_plan(plan.with_overrides(classes=("benign", "malicious")), 10))
