import re
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch

import fedids
from fedids_common.strategies import STRATEGIES
from fedids_flows.datasets.synthetic import generate_flows

FLOWS = generate_flows(900, 1)
train = partial(fedids.train, FLOWS, clients=3, rounds=2, engine="plain")
MANUAL = (Path(__file__).parents[2] / "docs/python.md").read_text()


@pytest.mark.parametrize("heading", ["Your own data", "A strategy", "A network"])
def test_manual_example_runs(heading, tmp_path, monkeypatch):
    code = re.search(rf"# {heading}\n\n```python\n(.*?)```", MANUAL, re.DOTALL)[1]
    assert len(code.splitlines()) < 25
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("fedids_local.training.SYNTHETIC_ROW_COUNT", 3000)
    exec(code, names := {})
    assert names["detector"].metrics["accuracy"] > 0.8


@pytest.mark.parametrize("secure", [False, True])
def test_strategy_object_trains_same_model_as_its_name(secure):
    by_name, by_object = (
        train(strategy=s, secure=secure) for s in ("scaffold", STRATEGIES["scaffold"])
    )
    assert by_name.predict(FLOWS).equals(by_object.predict(FLOWS))
    assert not by_object.metrics["set_aside"]


def return_delta(plan, model, kept, trained):
    return fedids.Local(trained.parameters - model.parameters)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"strategy": fedids.Strategy(after=return_delta)},
            "must return weights within update_limit",
        ),
        ({"strategy": fedids.Strategy(advance=lambda m, r: r.average)}, "return a fedids.Global"),
        ({"strategy": fedids.Strategy(exchanges=("v",))}, "must have the `exchanges`"),
        ({"strategy": STRATEGIES["median"], "secure": True}, "--secure hides"),
        ({"strategy": fedids.Strategy(settings={"k": 1}), "k": "x"}, "not a valid k"),
        ({"strategy": fedids.Strategy(), "k": 1}, "no setting k"),
        ({"strategy": print}, "is not a valid strategy"),
        ({"network": torch.nn.Linear(2, 2)}, "is not a valid network"),
        ({"network": "absent"}, "no network called 'absent'"),
        ({"features": [pl.col("label") == "benign"]}, "not its label"),
        ({"features": ["proto"]}, "give no numbers"),
    ],
)
def test_invalid_plugin_is_rejected_before_training(options, message):
    with pytest.raises(fedids.FedidsError, match=message):
        train(**options, on_round=pytest.fail)


def test_custom_optimiser_receives_learning_rate_and_settings():
    seen = set()

    def create_adamw(parameters, lr, *, l2_penalty=0.0):
        seen.add((lr, l2_penalty))
        return torch.optim.AdamW(parameters, lr, weight_decay=l2_penalty)

    assert (
        train(optimiser=create_adamw, l2_penalty=0.5, learning_rate=0.003).metrics["accuracy"] > 0.8
    )
    assert (0.003, 0.5) in seen


FEATURES = [pl.col("orig_pkts").log1p(), pl.col("conn_state") == "S0", "id.resp_p"]
STRATEGY = fedids.Strategy(advance=lambda model, this: fedids.Global(this.average.astype(float)))


def test_plugin_objects_reach_client_processes():
    expected, actual = (
        train(features=FEATURES, strategy=STRATEGY, transport=transport).predict(FLOWS)["score"]
        for transport in ("inprocess", "grpc")
    )
    np.testing.assert_allclose(expected, actual, 1e-4)


def test_loading_model_requires_its_custom_features(tmp_path, monkeypatch):
    detector = train(features=FEATURES, strategy=STRATEGY)
    detector.save(tmp_path / "model.fedids")
    monkeypatch.setattr("fedids_common.plugins._registered", {})
    with pytest.raises(fedids.FedidsError, match="as features="):
        fedids.load_model(tmp_path / "model.fedids")
    loaded = fedids.load_model(tmp_path / "model.fedids", features=FEATURES)
    assert loaded.predict(FLOWS).equals(detector.predict(FLOWS))
