"""The labels that a site without any trains on."""

import polars as pl
import pytest

import fedids
from fedids_detection.labels.labeler import TrainingLabeler
from fedids_detection.options import SensorOptions
from fedids_detection.times import DAY
from fedids_flows.datasets.synthetic import generate_flows
from fedids_flows.label_rules import LabelRules
from fedids_flows.writing import write_labelled_log
from support.stack import Stack
from support.traffic import (
    ANSWERED,
    DEVICE,
    get_host_address,
    make_flows,
    make_healthy_flows,
    merge_flows,
)

CALLS = make_flows(200, 4444, 900, start=3 * DAY)
SCAN = make_flows(200, 23, 5, peer=lambda n: get_host_address(n << 8), start=4 * DAY)
ONCE = make_flows(1, 8080, like=ANSWERED, start=DAY, peer=get_host_address(1))
LOG = merge_flows(make_healthy_flows(6), CALLS, SCAN, ONCE)


@pytest.fixture
def label_by_port(tmp_path):
    def read_labels(
        table=LOG, clean=None, known_bad=(), read=TrainingLabeler.stream_pseudo_labeled
    ):
        write_labelled_log(table, tmp_path / "conn.log")
        labeler = TrainingLabeler(
            LabelRules.from_options(clean, known_bad), SensorOptions(known_bad=known_bad), tmp_path
        )
        flows = pl.concat(read(labeler, [tmp_path / "conn.log"]))
        assert flows["uid"].equals(table["uid"])
        return {port: set(rows["label"]) for (port,), rows in flows.group_by("id.resp_p")}

    return read_labels


@pytest.mark.parametrize(("clean", "once"), [(None, None), (["all"], "benign")])
def test_baseline_is_benign_and_suspect_flows_are_excluded_even_if_clean(
    label_by_port, caplog, clean, once
):
    assert label_by_port(clean=clean) == {443: {"benign"}, 4444: {None}, 23: {None}, 8080: {once}}
    assert f"Left 400 flows out of training, since the sensor suspects {DEVICE}" in caplog.text


def test_device_infected_from_start_gets_no_labels(label_by_port):
    assert label_by_port(merge_flows(make_healthy_flows(3), make_flows(900, 4444, 300))) == {
        443: {None},
        4444: {None},
    }


@pytest.mark.parametrize(("verdict", "label"), [("infected", "malicious"), ("harmless", "benign")])
def test_verdict_labels_all_flows_of_its_case(label_by_port, tmp_path, verdict, label):
    label_by_port()
    alerts = fedids.detect(tmp_path / "conn.log", state=tmp_path)
    fedids.verdict(tmp_path, alerts[0]["fedids"]["case"], verdict)
    assert label_by_port() == {443: {"benign"}, 4444: {label}, 23: {label}, 8080: {None}}


def test_known_bad_peer_is_malicious(label_by_port, tmp_path):
    (tmp_path / "bad").write_text(CALLS["id.resp_h"][0])
    assert label_by_port(known_bad=[tmp_path / "bad"])[4444] == {"malicious"}


def test_labelled_log_and_private_run_use_no_sensor(label_by_port):
    partly = LOG.with_columns(label=pl.when(pl.col("id.resp_p") == 23).then(pl.lit("malicious")))
    assert label_by_port(partly)[443] == {None}
    assert label_by_port(read=TrainingLabeler.stream_rule_labeled)[443] == {None}


def test_labeling_repeats_no_note_about_addresses(tmp_path, caplog):
    external = make_flows(1, 80, device="203.0.113.1", peer=get_host_address(1))
    write_labelled_log(merge_flows(make_healthy_flows(1), external), tmp_path / "conn.log")
    labeler = TrainingLabeler(LabelRules(), SensorOptions())
    for _ in range(2):
        list(labeler.stream_pseudo_labeled([tmp_path / "conn.log"]))
    assert "taken to be" not in caplog.text
    assert caplog.text.count("neither end is known") == 1


def test_unlabelled_files_train_beside_labelled_ones(tmp_path):
    write_labelled_log(LOG, tmp_path / "home.log")
    write_labelled_log(generate_flows(600, 0), tmp_path / "lab.log")
    trained = fedids.train(tmp_path, partition="by-file", rounds=1)
    assert 100 < trained.metrics["site_rows"]["home"] < len(make_healthy_flows(6))


def test_verdict_at_watching_site_starts_new_run(tmp_path):
    write_labelled_log(LOG, tmp_path / "conn.log")
    with Stack(tmp_path) as stack:
        stack.start_server("--clients", 1, "--rounds", 2)
        join = (
            "client",
            "--server",
            stack.address,
            "--token-file",
            stack.state_directory / "join.token",
        )
        site = stack.run(
            *join, "--state", tmp_path / "site", "--watch", tmp_path / "conn.log", "--share"
        )
        stack.wait_for_status(lambda status: status["model"] == 1 and status["phase"] == "idle")
        assert not fedids.load_model(stack.state_directory / "model.fedids").model.has_classifier
        site.wait_for_output("port 23")
        fedids.verdict(tmp_path / "site", fedids.cases(tmp_path / "site")[0]["id"], "infected")
        first = stack.get_status()["run"]
        stack.wait_for_status(lambda status: status["run"] != first and status["phase"] == "idle")
        assert stack.get_status()["last_round"]["round"] == 2
