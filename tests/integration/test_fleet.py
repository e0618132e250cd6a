"""A server and live sites that forward their cases, as real processes."""

import re
import time
from unittest.mock import ANY

import pytest

import fedids
from fedids_detection.times import DAY
from support.cases import ConsoleSession
from support.forwarding import append_flows, start_sensor_client
from support.monitoring import run_alertmanager, run_prometheus
from support.stack import find_free_port, wait_until
from support.traffic import DEVICE, SERVER, make_flows, make_healthy_flows
from support.webhook import WebhookListener

NOW = 5 * DAY
FORWARDING = "--forward-cases", "--accept-verdicts"


def start_fleet(stack, site_options, *server_options):
    """Start a server that never trains, and a site with a history for each of `site_options`."""
    server = stack.start_server("--clients", 5, "--quorum", 5, *server_options)
    sites = {}
    for name, options in site_options.items():
        append_flows(stack, name, make_healthy_flows(5))
        sites[name] = start_sensor_client(stack, name, *options)
    return server, sites


def infect_site(stack, name):
    append_flows(stack, name, make_flows(3, 6667, 60, start=NOW))


def list_states(state):
    return {case["site"]: case["state"] for case in fedids.cases(state)}


def test_cases_and_verdicts_survive_outages_of_either_end(stack):
    options = {"clinic": FORWARDING, "shop": ["--forward-cases"], "private": []}
    (server, sites), state = start_fleet(stack, options), stack.state_directory
    stack.wait_for_status(lambda status: len(status["sites"]) == 3)
    server.kill()
    for name in sites:
        infect_site(stack, name)
    for site in sites.values():
        site.wait_for_output('"event_type": "alert"')
    server.start()
    wait_until(lambda: list_states(state) == {"clinic": "open", "shop": "open"})

    # Both sites have the same log, and so the same case id.
    [local] = fedids.cases(stack.directory / "clinic")
    key = f"{local['id']}@clinic"
    assert fedids.cases(state, site="clinic") == [
        local | {"id": key, "site": "clinic", "device_id": ANY}
    ]
    with pytest.raises(fedids.FedidsError, match=f"give one of {key}, "):
        fedids.verdict(state, local["id"], "infected")
    with pytest.raises(fedids.FedidsError, match="shop accepts no verdicts"):
        fedids.verdict(state, f"{local['id']}@shop", "harmless")
    with pytest.raises(fedids.FedidsError, match=r"clinic refused .* does not share"):
        fedids.verdict(state, key, "infected", share=True)

    sites["clinic"].kill()
    server.kill()
    server.start()
    command = stack.run("verdict", key, "infected", "--note", "seen", "--state", state)
    command.wait_for_output("is sent when clinic connects")
    sites["clinic"].start()
    wait_until(lambda: list_states(state) == {"clinic": "infected", "shop": "open"})
    assert fedids.verdict(state, key, "cleaned")["state"] == "cleaned"
    verdicts = fedids.case(stack.directory / "clinic", local["id"])["verdicts"]
    assert [(v["verdict"], v["note"]) for v in verdicts] == [("infected", "seen"), ("cleaned", "")]
    assert verdicts[0]["by"].endswith(" (server)")
    assert fedids.case(state, key)["verdicts"] == verdicts

    fedids.forget_device(stack.directory / "clinic", local["device_id"])
    wait_until(lambda: list_states(state) == {"shop": "open"})
    assert stack.run("revoke", "shop", "--state", state).wait() == 0
    address = local["device"].encode()
    wait_until(lambda: not any(address in path.read_bytes() for path in state.glob("fleet.*")))
    assert "Traceback" not in "".join(process.output for process in stack.processes)


def test_infection_is_notified_decided_shared_and_blocked_despite_a_crash(stack):
    state, names = stack.state_directory, ("clinic", "shop", "school", "depot")
    with WebhookListener() as webhook:
        site_options = dict.fromkeys(names, (*FORWARDING, "--share"))
        options = "--notify", webhook.url, "--console", find_free_port()
        server, sites = start_fleet(stack, site_options, *options)
        command = stack.run("accounts", "--add", "Ana", "--state", state)
        assert command.wait() == 0
        session = ConsoleSession(command.output.split()[-1])
        wait_until(lambda: session.get("/federation").text.count("The log is stale") == 4)

        def list_alerts():
            alerts = [event["fedids"] for event in webhook.events if event["event_type"] == "alert"]
            return [(alert["site"], alert["signal"]) for alert in alerts]

        infected_at = time.monotonic()
        infect_site(stack, "clinic")
        [first_alert] = wait_until(list_alerts)
        print(f"The webhook was called after {(latency := time.monotonic() - infected_at):.2f} s.")
        assert latency < 5
        assert first_alert[0] == "clinic"

        server.kill()
        append_flows(stack, "shop", make_flows(1, 6667, start=NOW))  # Too few for an alert.
        server.start()
        wait_until(lambda: server.output.count("clinic has connected") == 2)
        [path] = re.findall(r'href="(/cases/\w+@clinic)"', session.get("/").text)
        for form, expected in (
            ({"verdict": "infected", "by": "someone else"}, "Found infected"),
            ({"state": "infected", "share": "yes", "host": SERVER}, "Shared with the federation"),
        ):
            [revision] = re.findall(r'name="revision" value="(\d+)"', session.get(path).text)
            assert session.post(path, data=form | {"revision": revision}).ok
            wait_until(lambda expected=expected: expected in session.get(path).text)
        [case] = fedids.cases(stack.directory / "clinic")
        verdicts = fedids.case(stack.directory / "clinic", case["id"])["verdicts"]
        assert [verdict["by"] for verdict in verdicts] == 2 * ["Ana (server)"]

        sites["shop"].wait_for_output('"signal": "confirmed"')
        wait_until(lambda: ("shop", "confirmed") in list_alerts())
        assert list_alerts() == [first_alert, ("shop", "confirmed")]
    expected = {("controller", SERVER), ("device", DEVICE)}
    assert {entry[:2] for entry in fedids.blocklist(state, site="clinic")} == expected
    wait_until(lambda: [entry.host for entry in fedids.blocklist(state)] == [SERVER])
    assert session.link.partition("=")[2] not in server.output
    assert "Traceback" not in "".join(process.output for process in stack.processes)


def test_server_metrics_alert_on_cases_and_stopped_sensor(stack, tmp_path):
    metrics_port = find_free_port()
    with (
        WebhookListener() as webhook,
        run_alertmanager(tmp_path, webhook.url) as alertmanager_port,
        run_prometheus(tmp_path, {"server": [metrics_port]}, alertmanager_port),
    ):

        def wait_for_alert(name, status="firing"):
            def list_sites():
                alerts = [alert for body in webhook.bodies for alert in body["alerts"]]
                matches = (
                    a for a in alerts if (a["labels"]["alertname"], a["status"]) == (name, status)
                )
                return {alert["labels"]["site"] for alert in matches}

            assert wait_until(list_sites, name) == {"clinic"}

        _, sites = start_fleet(stack, {"clinic": FORWARDING}, "--metrics", metrics_port)
        infect_site(stack, "clinic")
        wait_for_alert("FedidsOpenCase")
        fedids.verdict(
            stack.state_directory, fedids.cases(stack.state_directory)[0]["id"], "infected"
        )
        wait_for_alert("FedidsInfectedDevice")
        wait_for_alert("FedidsOpenCase", "resolved")
        webhook.bodies.clear()
        sites["clinic"].kill()
        wait_for_alert("FedidsSensorDown")
