"""Intel sharing between client and server processes."""

import json
import re
import time
from functools import partial

import fedids
from fedids_detection.times import DAY
from support.forwarding import append_flows, start_sensor_client
from support.monitoring import get_url
from support.stack import find_free_port, set_environment, wait_until
from support.traffic import (
    ANSWERED,
    DEVICE,
    SERVER,
    make_flows,
    make_healthy_flows,
    merge_flows,
)
from support.webhook import WebhookListener

UPDATE_SERVER = {"peer": "192.0.2.80", "like": ANSWERED, "service": "ssl"}
NOW = 9 * DAY


def get_signal_ids(site):
    alerts = [json.loads(line) for line in site.output.splitlines() if line.startswith("{")]
    return [alert["alert"]["signature_id"] % 100 for alert in alerts]


def list_event_fields(webhook, event_type):
    return [event["fedids"] for event in webhook.events if event["event_type"] == event_type]


def test_shared_intel_reaches_site_that_shares_nothing(stack):
    for name in "abc":
        append_flows(stack, name, make_healthy_flows(9), make_flows(9, 443, DAY, **UPDATE_SERVER))
    for name in "de":
        append_flows(stack, name, make_healthy_flows(9), make_flows(1, 6667, start=NOW - DAY))
    # The quorum is never met, which shows that sharing needs no training run.
    server = stack.start_server("--clients", 5, "--quorum", 5)
    assert "--share" in server.output
    a, b, _ = (start_sensor_client(stack, name, "--share") for name in "abc")
    d = start_sensor_client(stack, "d")
    ignoring = start_sensor_client(stack, "e", "--ignore", "sightings", "--ignore", "controllers")
    stack.wait_for_status(lambda status: status["sighted_sites"] == 3)

    append_flows(stack, "a", make_flows(3, 6667, 60, start=NOW))
    [case] = wait_until(lambda: fedids.cases(stack.directory / "a"))
    verdict = "verdict", case["id"], "infected", "--state", stack.directory / "a"
    stack.run(*verdict, "--share").wait_for_output(f"Shared with the federation: {SERVER}.")
    wait_until(lambda: get_signal_ids(d) == [27])
    assert fedids.cases(stack.directory / "d")[0]["severity"] == 1
    append_flows(stack, "b", make_flows(1, 6667, start=NOW))
    wait_until(lambda: get_signal_ids(b) in ([25], [27]))

    new_flows = make_flows(
        3, 443, 60, start=NOW, **UPDATE_SERVER | {"peer": "192.0.2.81"}, orig_bytes=1
    )
    new_flows = merge_flows(new_flows, make_flows(20, 443, 60, start=NOW + 200, **UPDATE_SERVER))
    for name in "de":
        append_flows(
            stack, name, new_flows, make_flows(3, 7000, 60, peer="198.18.0.1", start=NOW + 2000)
        )
    wait_until(lambda: get_signal_ids(ignoring) == [16, 15])
    wait_until(lambda: get_signal_ids(d) == [27, 15])
    assert get_signal_ids(a) == [15]

    sites = stack.wait_for_status(lambda status: status["sites"]["b"]["sensor"]["raised"])["sites"]
    assert (sites["b"]["sensor"]["open_cases"], sites["d"]["sensor"]["open_cases"]) == (1, None)
    assert sites["d"]["role"] == "watches"
    assert time.time() - sites["d"]["sensor"]["newest_flow"] > DAY
    stack.run("status", "--state", stack.state_directory).wait_for_output("raised 1 finding")

    def get_federation_note():
        [finding] = fedids.case(
            stack.directory / "b", fedids.cases(stack.directory / "b")[0]["id"]
        )["findings"]
        return finding["federation"]

    server.kill()
    server.start()
    stack.wait_for_status(lambda status: (status["controllers"], status["sighted_sites"]) == (1, 3))
    command = "controllers", "--state", stack.state_directory
    stack.run(*command, "--withdraw", SERVER).wait_for_output("withdrawn")
    wait_until(lambda: not get_federation_note())
    assert stack.run(*command, "--restore", SERVER).wait() == 0
    wait_until(get_federation_note)
    # FEDIDS_SHARE configures a client, and must not make `fedids verdict` share.
    enable_sharing = partial(set_environment, {"FEDIDS_SHARE": "true"})
    stack.run(*verdict, "--withdraw", prepare=enable_sharing).wait_for_output("no longer shares")
    wait_until(lambda: not get_federation_note())
    assert "Traceback" not in "".join(process.output for process in stack.processes)


def test_server_distributes_lists_and_notifies_of_cases_and_silence(stack):
    feed, allowlist = stack.directory / "feodo.csv", stack.directory / "allowlist"
    feed.write_text(header := "dst_ip,c2_status,malware\n")
    allowlist.write_text("Vendors\n192.0.2.80 443 # updates\n")
    for name in "ab":
        calls = make_flows(1, 6667), make_flows(1, 443, **UPDATE_SERVER)
        append_flows(stack, name, make_healthy_flows(1), *calls)
    port = find_free_port()
    with WebhookListener() as webhook, WebhookListener() as site_webhook:
        options = "--distribute-known-bad", feed, "--distribute-allowlist", allowlist
        options += "--notify", webhook.url, "--silent-after", 1, "--metrics", port
        server = stack.start_server("--clients", 3, *options)
        options = "--accept-list", "known-bad", "--accept-list", "allowlist", "--forward-cases"
        a = start_sensor_client(stack, "a", *options, "--notify", site_webhook.url)
        b = start_sensor_client(stack, "b")
        received = stack.directory / "a/received-allowlist.txt"
        wait_until(lambda: received.exists() and received.read_text() == "192.0.2.80 443\n")
        feed.write_text(f"{header}{SERVER},online,Mirai\n192.0.2.80,online,Mirai\n")
        for listener in (webhook, site_webhook):
            [fields] = wait_until(partial(list_event_fields, listener, "alert"))
            assert (fields["site"], fields["feed"], fields["family"]) == ("a", feed.name, "Mirai")
        assert (get_signal_ids(a), get_signal_ids(b)) == ([28], [])
        metrics = get_url(f"http://127.0.0.1:{port}/metrics").text
        [modified] = re.findall(r'modified_timestamp_seconds{list="known-bad"} (.*)', metrics)
        assert float(modified) == feed.stat().st_mtime

        fedids.verdict(stack.directory / "a", fields["case"], "infected")
        wait_until(lambda: list_event_fields(webhook, "verdict"))
        fedids.backup(stack.state_directory, copy := stack.directory / "copy")
        assert fedids.blocklist(copy) == []
        assert [entry.host for entry in fedids.blocklist(copy, site="a")] == [SERVER, DEVICE]
        webhook.bodies.clear()  # A slow start also counts as silence.
        b.kill()
        wait_until(lambda: {"site": "b", "state": "silent"} in list_event_fields(webhook, "site"))
    assert "secret-token" not in server.output + a.output
    server.kill()
    stack.state_directory = copy
    stack.start_server("--clients", 3)
    stack.wait_for_status(lambda status: status["sites"]["a"]["connected"])
