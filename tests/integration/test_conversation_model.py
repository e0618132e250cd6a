"""The conversation model from unlabelled logs to alerts, on synthetic traffic."""

import asyncio
from dataclasses import replace

import numpy as np
import polars as pl
import pytest

import fedids
from fedids.api.site_report import read_site_report
from fedids_base.errors import FedidsError
from fedids_client.flow_sources import create_file_source, create_watched_source
from fedids_client.site import Site
from fedids_common.model.file import Model
from fedids_common.planning.presets import make_plan
from fedids_detection.labels.labeler import TrainingLabeler
from fedids_detection.options import SensorOptions
from fedids_flows.label_rules import LabelRules
from fedids_local.transports.inprocess import InProcessTransport
from fedids_server.checkpoint import Checkpoint
from fedids_server.dispatch import TaskDispatcher
from fedids_server.run.run import TrainingRun
from support.conversations import (
    CONTROLLER,
    VENDORS,
    make_beacon,
    make_vendor_calls,
    save_common_peers,
    write_site,
)
from support.traffic import START, detect_alerts, make_sensor


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    """Three sites, of which the last is infected from its first minute."""
    root = tmp_path_factory.mktemp("sites")
    extras = [], [], [make_beacon(400)]
    return [
        write_site(root / f"s{n}", make_vendor_calls(n), *more) for n, more in enumerate(extras)
    ]


@pytest.fixture(scope="module")
def detector(logs):
    return fedids.train(logs, partition="by-file", rounds=20)


def create_labeler(state=None):
    return TrainingLabeler(LabelRules(), SensorOptions(), state)


def test_site_that_is_infected_from_its_first_day_does_not_teach_its_controller(logs, detector):
    assert fedids.detect(logs[2]) == []
    [alert] = fedids.detect(logs[2], detector)
    assert (alert["dest_ip"], alert["fedids"]["signal"]) == (CONTROLLER, "conversation")
    assert alert["timestamp"] < "2023-11-15T00:10"
    assert "no look-up returned its address" in alert["fedids"]["reason"]


@pytest.mark.parametrize(
    "columns",
    [
        {"id.orig_p": lambda index: 40000 + index // 15},  # four connections, with retries
        {
            "ts": lambda index: START + 60 + index,
            "duration": lambda index: index * 7 % 3,
        },  # a burst
    ],
)
def test_rows_of_under_five_distinct_calls_raise_no_alert(tmp_path, detector, columns):
    site = write_site(tmp_path / "site", make_vendor_calls(9), make_beacon(**columns))
    assert fedids.detect(site, detector) == []


@pytest.mark.parametrize(
    ("call_count", "jitter", "expected_count"), [(60, 0.03, 0), (200, 0.03, 1), (200, 0, 0)]
)
def test_beacon_of_one_second_raises_an_alert_if_it_persists_and_is_not_polling(
    tmp_path, detector, call_count, jitter, expected_count
):
    times = START + 60 + np.random.default_rng(0).normal(1.1, jitter, call_count).cumsum()
    beacon = make_beacon(call_count, ts=times.tolist().__getitem__, duration=0.2)
    site = write_site(tmp_path / "site", make_vendor_calls(9), beacon)
    reasons = [alert["fedids"]["reason"] for alert in fedids.detect(site, detector)]
    assert ["every 1.1 seconds" in reason for reason in reasons] == [True] * expected_count


def test_named_beacon_raises_no_alert(tmp_path, detector):
    beacon = make_beacon(peer=VENDORS["api.vendor0.com"], port=8883)
    assert (
        fedids.detect(write_site(tmp_path / "site", make_vendor_calls(9), beacon), detector) == []
    )


@pytest.mark.parametrize(
    ("verdict", "labels"), [("open", []), ("infected", [True]), ("harmless", [False])]
)
def test_only_a_verdict_makes_a_nameless_beacon_an_example(
    tmp_path, logs, detector, verdict, labels
):
    [alert] = fedids.detect(logs[2], detector, state=tmp_path)
    if verdict != "open":
        fedids.verdict(tmp_path, alert["fedids"]["case"], verdict)
    examples = create_labeler(tmp_path).read_conversations([logs[2]])
    assert examples.filter(named=0)["is_infected"].unique().to_list() == labels


@pytest.mark.parametrize(
    ("common_peer", "expected_count"), [("203.0.113.0/24 tcp/443", 0), ("vendor0.com", 1)]
)
def test_sightings_lower_the_score_of_the_common_peer_alone(
    tmp_path, logs, detector, common_peer, expected_count
):
    save_common_peers(tmp_path, [common_peer])
    assert len(fedids.detect(logs[2], detector, state=tmp_path)) == expected_count


def test_sightings_make_a_nameless_beacon_a_common_benign_example(tmp_path, logs):
    save_common_peers(tmp_path, ["203.0.113.0/24 tcp/443"])
    examples = create_labeler(tmp_path).read_conversations([logs[2]])
    assert examples["named", "common", "is_infected"].unique().sort("named").rows() == [
        (0, 1, False),
        (1, 0, False),
    ]


@pytest.mark.parametrize("labels", [[None, None], ["benign", "malicious"]])
def test_dataframe_trains_a_conversation_model(labels):
    parts = zip([make_vendor_calls(0), make_beacon()], labels, strict=True)
    flows = pl.concat(rows.with_columns(label=pl.lit(name, pl.String)) for rows, name in parts)
    detector = fedids.train(flows, clients=2, rounds=1)
    assert detector.metrics["conversation_model"]["device_days"] > 0


@pytest.mark.parametrize(("fraction", "expected"), [(1, 10), (0.5, 20), (0.1, 40)])
def test_run_without_a_classifier_ends_with_the_conversation_model(fraction, expected):
    plan = make_plan(fraction=fraction).with_overrides(has_conversations=True, classifier=False)
    assert plan.rounds_to_train == expected


def test_site_without_logs_trains_from_its_sensor_table(tmp_path):
    sensor = make_sensor(state=tmp_path)
    sensor.keeps_calls = True
    detect_alerts(make_vendor_calls(0), sensor=sensor)
    sensor.store.close()
    site = Site("capture", create_watched_source([], create_labeler(tmp_path)))

    async def train():
        run = await TrainingRun.start(
            TaskDispatcher(InProcessTransport([site])), make_plan(rounds=1), None
        )
        await run.train(lambda *_: None, None)
        return await run.finalize()

    assert site.flow_source.conversations().height
    assert asyncio.run(train()).metrics["conversation_model"]["device_days"] > 0


def test_resumed_run_has_the_weights_of_an_uninterrupted_one(tmp_path, logs):
    def connect_sites():
        sites = (Site(log.name, create_file_source([log], create_labeler())) for log in logs[:2])
        return TaskDispatcher(InProcessTransport(sites))

    def save_checkpoint(state, record):
        (tmp_path / str(record.round)).write_bytes(state.to_bytes())

    async def train_twice():
        whole = await TrainingRun.start(connect_sites(), make_plan(rounds=3), None)
        await whole.train(save_checkpoint, None)
        resumed = TrainingRun(connect_sites(), Checkpoint.read(tmp_path / "1"), None)
        await resumed.train(lambda *_: None, None)
        return [run.state.conversations.smoothed.parameters for run in (whole, resumed)]

    np.testing.assert_array_equal(*asyncio.run(train_twice()))


def test_secure_run_gives_the_weights_of_a_plain_one(logs):
    plain, secure = (
        fedids.train(logs, partition="by-file", rounds=1, secure=secure).model.conversation_model
        for secure in (False, True)
    )
    for name, weights in plain.groups["parameters"].items():
        np.testing.assert_allclose(secure.groups["parameters"][name], weights, atol=1e-4)


def test_flow_classifier_has_the_same_weights_without_a_conversation_model(tmp_path, logs):
    (tmp_path / "bad.txt").write_text(CONTROLLER)
    options = {"partition": "by-file", "rounds": 2, "known_bad": tmp_path / "bad.txt"}
    both, alone = (
        fedids.train(logs, conversation_alert_rate=rate, **options).model for rate in (0.02, 0)
    )
    assert (bool(both.conversation_model), alone.conversation_model) == (True, None)
    np.testing.assert_equal(both.groups["parameters"], alone.groups["parameters"])


@pytest.mark.parametrize("options", [{"epsilon": 1}, {"preset": "exp1"}])
def test_private_run_and_paper_presets_train_no_conversation_model(options):
    assert make_plan(**options).conversation_alert_rate == 0


def test_private_run_refuses_a_conversation_model():
    with pytest.raises(FedidsError, match="conversation_alert_rate"):
        make_plan(epsilon=1, conversation_alert_rate=0.1)


def test_model_file_refuses_a_nested_model_of_another_kind(detector):
    nested = {"file": np.frombuffer(detector.model.to_bytes(), np.uint8)}
    forged = replace(detector.model, groups=detector.model.groups | {"conversation": nested})
    with pytest.raises(FedidsError, match="damaged"):
        Model.from_bytes(forged.to_bytes())


def test_evaluate_reports_the_alert_rate_on_unlabelled_logs(logs, detector):
    report = detector.evaluate(logs[2])
    assert report["model_alerts_per_device_day"] == pytest.approx(1 / report["device_days"])
    assert report["model_only"]["open"] == report["alerts"] == 1
    assert "at 3 sites" in report["trained_on"]


def test_site_report_gives_the_verdicts_on_the_findings_of_a_model(tmp_path, logs, detector):
    [alert] = fedids.detect(logs[2], detector, state=tmp_path)
    fedids.verdict(tmp_path, alert["fedids"]["case"], "infected")
    report = read_site_report(tmp_path)
    assert (report["model_only"]["infected"], report["model_only"]["open"]) == (1, 0)
    assert CONTROLLER in report["model_only_findings"][0]["reason"]
