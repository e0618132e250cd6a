"""The option `attacks`."""

import re
from pathlib import Path

import polars as pl
import pytest

import fedids
from fedids_common.planning.presets import make_plan
from fedids_flows.datasets.synthetic import generate_flows
from fedids_local.attacks import Attack, assign_attackers
from fedids_local.partitioning import FederatedDataset
from fedids_local.site_evaluation import assign_test_rows

FLOWS = generate_flows(1200, 0)
OPTIONS = {"clients": 3, "rounds": 5, "preset": "fedavg", "device": "cpu"}


def test_flipped_labels_keep_a_family_for_each_attack():
    sites = {"a": FLOWS.filter(label="benign"), "b": FLOWS}
    dataset = FederatedDataset(sites, FLOWS).with_attacks([Attack(kind="flip-labels")])
    assert set(dataset.sites["a"]["label"]) == {"malicious"}
    assert dataset.sites["a"]["family"].null_count() == 0
    assert dataset.sites["b"].equals(FLOWS)


def test_count_skips_sites_that_another_attack_names():
    counted, named = Attack(kind="backdoor", sites=2), Attack(kind="flip-labels", sites=("a",))
    attackers = assign_attackers([counted, named], list("abcd"))
    assert attackers == {"a": named, "b": counted, "c": counted}


def test_poisoning_does_not_change_the_test_rows_of_a_site():
    dataset = FederatedDataset({"a": FLOWS.filter(label="benign"), "b": FLOWS}, FLOWS)
    expected, actual = (
        assign_test_rows(FLOWS, dataset.with_attacks(attacks), make_plan())["a"].tolist()
        for attacks in ([], [Attack(kind="flip-labels")])
    )
    assert actual == expected


def test_trigger_accepts_the_nested_keys_of_toml():
    attack = Attack(kind="backdoor", trigger={"id": {"resp_p": 443}, "proto": "udp"})
    assert attack.trigger == {"id.resp_p": 443, "proto": "udp"}


def test_backdoor_success_rate_counts_triggered_attacks_called_benign():
    backdoor = {"kind": "backdoor", "trigger": {"id.resp_p": 443}}
    detector = fedids.train(FLOWS, test=FLOWS, attacks=backdoor | {"sites": 3}, **OPTIONS)
    triggered = FLOWS.filter(label="malicious").with_columns(pl.lit(443).alias("id.resp_p"))
    rate = (detector.predict(triggered)["class"] == "benign").mean()
    assert detector.metrics["attack_success_rate"] == pytest.approx(rate)
    baseline = fedids.train(FLOWS, test=FLOWS, attacks=backdoor | {"sites": 0}, **OPTIONS)
    assert rate > baseline.metrics["attack_success_rate"] + 0.3


@pytest.mark.parametrize("options", [{}, {"compression": "8-bit"}, {"secure": True}])
def test_scaled_update_ruins_unguarded_model(options):
    metrics = fedids.train(
        FLOWS, attacks="scale-update", **OPTIONS | options | {"rounds": 2}
    ).metrics
    rate = 1 - metrics["accuracy"]
    assert rate > 0.3
    assert metrics["attacks"] == [
        {"kind": "scale-update", "sites": ["site-01"], "success_rate": rate}
    ]


def test_attack_over_grpc_equals_attack_in_process():
    attack = {"kind": "flip-labels", "scale": 3, "inflate_row_count": True}
    first, second = (
        fedids.train(FLOWS, attacks=attack, transport=transport, **OPTIONS).metrics
        for transport in ("inprocess", "grpc")
    )
    assert first["attack_success_rate"] == second["attack_success_rate"] > 0.8
    assert [r["loss"] for r in first["history"]] == [r["loss"] for r in second["history"]]


def test_manual_example_runs(monkeypatch):
    manual = (Path(__file__).parents[2] / "docs/simulation.md").read_text()
    monkeypatch.setattr("fedids_local.training.SYNTHETIC_ROW_COUNT", 2000)
    exec(re.search(r"# Attacks\n\n```python\n(.*?)```", manual, re.DOTALL)[1], names := {})
    assert names["detector"].metrics["attack_success_rate"] > 0.5


def test_study_reports_success_rate(tmp_path):
    grid = {"attacks": {"none": [], "flipped": {"kind": "flip-labels", "sites": 3}}}
    frame = fedids.study(FLOWS, grid, out=tmp_path, seeds=[1], jobs=1, **OPTIONS).frame
    assert frame["attack_success_rate"].to_list() == [None, pytest.approx(1, abs=0.2)]


@pytest.mark.parametrize(
    ("attacks", "message"),
    [
        ("flip", "'flip' is not a valid kind in attacks: .*flip-labels"),
        ({"kind": "flip-labels", "trigger": {"proto": "udp"}}, "Only a backdoor uses trigger"),
        ({"kind": "backdoor", "site": 2}, "attack field.*site"),
        ({"kind": "backdoor", "sites": 4}, "sites=4"),
        ({"kind": "backdoor", "sites": ["north"]}, "north.*site-01"),
        ({"kind": "backdoor", "trigger": {"port": 1}}, "trigger {'port': 1}"),
        ({"kind": "backdoor", "sites": 0, "trigger": {"id.resp_p": "x"}}, "does not fit"),
    ],
)
def test_invalid_attack_is_rejected_before_training(attacks, message):
    with pytest.raises(fedids.FedidsError, match=message):
        fedids.train(FLOWS, attacks=attacks, on_round=pytest.fail, **OPTIONS)
