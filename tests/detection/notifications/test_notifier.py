import json
import logging
import socket
import threading
import time
from unittest.mock import Mock

import pytest

import fedids
from fedids_detection.notifications import notifier
from fedids_detection.notifications.endpoints import create_endpoints
from fedids_detection.options import SensorOptions
from fedids_detection.service import DetectionJob, run_sensor
from fedids_detection.store import SensorStore
from fedids_flows.writing import write_labelled_log
from support.cases import detect_with_state
from support.stack import wait_until
from support.traffic import DEVICE, SERVER, make_flows
from support.webhook import WebhookListener


@pytest.fixture
def webhook():
    with WebhookListener() as listener:
        yield listener


@pytest.fixture
def detect(tmp_path):
    """Return a function that raises a finding at each of `count` devices, and gives the alerts."""
    (feed := tmp_path / "feodo.csv").write_text(f"dst_ip,c2_status,malware\n{SERVER},online,Mirai")

    def run_detection(*urls, count=1, state=tmp_path / "state", follow_until=None):
        flows = make_flows(count, 4444, device=lambda n: f"192.168.1.{5 + n}", uid="C1")
        write_labelled_log(flows, log := tmp_path / "conn.log")
        options, lines = SensorOptions(known_bad=[feed]), []
        job = DetectionJob([log], options, None, state, follow_until, site="clinic", notify=urls)
        run_sensor(job, lines.append)
        return list(map(json.loads, lines))

    return run_detection


def test_webhook_receives_the_alert_with_site_feed_and_family(detect, webhook):
    [alert] = detect(webhook.url, state=None)
    [event], fields = webhook.events, alert["fedids"]
    assert (fields["site"], fields["feed"], fields["family"]) == ("clinic", "feodo.csv", "Mirai")
    assert event["fedids"] == fields | {"name": None}
    assert event["message"].startswith(f"clinic, {DEVICE}, case {fields['case']}: {DEVICE} called")


def test_verdict_given_between_runs_is_an_event(detect, webhook, tmp_path):
    case_id = detect(webhook.url)[0]["fedids"]["case"]
    fedids.verdict(tmp_path / "state", case_id, "cleaned", note="new\x1bfirmware")
    detect(webhook.url)
    _, event = webhook.events
    assert event["event_type"] == "verdict"
    assert (event["fedids"]["case"], event["fedids"]["state"]) == (case_id, "cleaned")
    assert event["message"].endswith("marked it as cleaned. new\\x1bfirmware")


@pytest.mark.parametrize("status", [500, 302])
def test_dead_endpoint_loses_nothing_and_blocks_no_other(detect, webhook, caplog, status):
    caplog.set_level(logging.DEBUG)
    with WebhookListener(status) as dead:
        assert len(detect(dead.url, webhook.url, count=30)) == len(webhook.events) == 30
        dead.status = 200
        detect(dead.url, webhook.url, count=30)
    assert dead.events == webhook.events
    assert len(dead.bodies) == 1
    assert f"number 1 (HTTP status {status})" in caplog.text
    assert "secret-token" not in caplog.text


def test_corrected_url_gets_the_queue_and_the_wrong_one_is_not_logged(detect, webhook, caplog):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        detect(f"http://127.0.0.1:{closed.getsockname()[1]}/secret-token")
    detect(webhook.url)
    assert len(webhook.events) == 1
    assert "ConnectionError" in caplog.text
    assert "secret-token" not in caplog.text


def count_pending(state):
    with SensorStore(state) as store:
        return notifier.count_pending(store)


@pytest.mark.parametrize("index", [0, 2])
def test_rejected_event_blocks_no_other_and_is_retried(detect, webhook, index):
    webhook.rejected_texts = [f'"192.168.1.{5 + index}"']
    devices = [alert["src_ip"] for alert in detect(webhook.url, count=4)]
    rejected = devices.pop(index)
    assert [event["src_ip"] for event in webhook.events] == devices
    webhook.rejected_texts = []
    detect(webhook.url, count=4)
    assert [event["src_ip"] for event in webhook.events] == [*devices, rejected]


def test_rejected_event_is_dropped_after_a_day(detect, webhook, tmp_path, monkeypatch):
    webhook.rejected_texts, now = [f'"{DEVICE}"'], time.time()
    for hours, expected_count in ((0, 1), (23, 1), (25, 0)):
        monkeypatch.setattr(time, "time", lambda hours=hours: now + 3600 * hours)
        detect(webhook.url, count=2)
        assert count_pending(tmp_path / "state") == expected_count


@pytest.mark.parametrize("other_count", [0, 1])
def test_removed_endpoint_leaves_no_events(detect, webhook, tmp_path, caplog, other_count):
    other_urls = [webhook.url] * other_count
    with WebhookListener(500) as dead:
        detect(dead.url, *other_urls)
    detect(*other_urls)
    assert count_pending(tmp_path / "state") == 0
    assert "Dropped 1 undelivered" in caplog.text


def test_undelivered_events_without_state_are_an_error(detect):
    with WebhookListener(500) as dead, pytest.raises(fedids.FedidsError, match="give --state"):
        detect(dead.url, state=None)


def test_delivery_is_retried_until_the_endpoint_recovers(tmp_path, monkeypatch):
    monkeypatch.setattr(notifier, "MIN_RETRY_SECONDS", 0.01)
    with (
        WebhookListener(503) as webhook,
        notifier.deliver_notifications(tmp_path, create_endpoints([webhook.url]), "clinic"),
    ):
        assert detect_with_state(tmp_path, make_flows(60, 23, peer=lambda n: f"198.18.0.{n}"))
        wait_until(lambda: webhook.request_count >= 3)
        webhook.status = 200
        wait_until(lambda: webhook.events)
    assert (len(webhook.events), count_pending(tmp_path)) == (1, 0)


def test_apprise_groups_messages(detect, webhook):
    alerts = detect(webhook.url.replace("http:", "json:"), count=3)
    [body] = webhook.bodies
    assert all(alert["fedids"]["reason"] in body["message"] for alert in alerts)


def test_syslog_gets_one_record_for_each_event(detect):
    with socket.socket(type=socket.SOCK_DGRAM) as listener:
        listener.bind(("127.0.0.1", 0))
        listener.settimeout(10)
        detect(f"rsyslog://127.0.0.1:{listener.getsockname()[1]}", count=2)
        assert [listener.recv(9000).count(b"clinic, 192.168.1.") for _ in range(2)] == [1, 1]


@pytest.mark.parametrize(
    "url", ["secret-token", "http://", "nope://secret-token", "http://[secret"]
)
def test_invalid_url_is_refused_without_being_shown(url, caplog):
    with pytest.raises(fedids.FedidsError, match="number 1 is not valid") as error:
        create_endpoints([url])
    assert "secret" not in f"{error.value}{caplog.text}"


def test_live_sensor_starts_with_an_unusable_feed(detect, tmp_path, caplog):
    (tmp_path / "feodo.csv").write_text("<html>Too many requests</html>")
    (stop := threading.Event()).set()
    assert detect(follow_until=stop) == []
    assert "Not using the new known-bad list" in caplog.text


def test_discord_message_has_no_mention_or_masked_link(monkeypatch):
    request = Mock(return_value=Mock(status_code=200, headers={}))
    monkeypatch.setattr("requests.Session.request", request)
    [endpoint] = create_endpoints([f"discord://{'1' * 24}/{'t' * 64}"])
    endpoint.send([{"message": "@everyone a@here <@&1> [Open](https://a.example), case ab@shop"}])
    content = json.loads(request.call_args.kwargs["data"])["content"]
    assert content.endswith("@ everyone a@ here < @&1> [Open] (https://a.example), case ab@shop")
