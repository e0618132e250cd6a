"""The services of docker-compose.yml as plain processes, scraped by a real Prometheus."""

import json
import os
import re
import subprocess
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from support.monitoring import (
    DEPLOY,
    FEDIDS,
    ROOT,
    find_free_port,
    get_url,
    load_panel_queries,
    run_in_background,
    run_prometheus,
    run_promtool,
    wait_until,
)


def run_fedids(directory, arguments):
    command = [*FEDIDS, *arguments.split()]
    result = subprocess.run(command, cwd=directory, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "Traceback" not in result.stderr, result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def federation(tmp_path_factory):
    """A server and two replicas that have finished a run of two rounds."""
    directory = tmp_path_factory.mktemp("federation")
    grpc_port, server_port, *client_ports = (find_free_port() for _ in range(4))
    address = f"127.0.0.1:{grpc_port}"
    with ExitStack() as exit_stack:

        def start_service(arguments, metrics_port, **variables):
            command = [*FEDIDS, *arguments.split(), "--token-file=join.token"]
            command += ["--metrics", metrics_port]
            log, env = directory / f"{metrics_port}.log", os.environ | variables
            return exit_stack.enter_context(run_in_background(command, log, cwd=directory, env=env))

        jobs = {"server": [server_port], "client": client_ports}
        query = exit_stack.enter_context(run_prometheus(directory, jobs))
        variables = {"FEDIDS_SERVER": address, "FEDIDS_ENGINE": "plain"}
        replicas = [
            start_service("compose replica --sites sites", port, **variables)
            for port in client_ports
        ]
        wait_until(lambda: len(list(directory.glob("sites/lobby/*/.lock"))) == 2)
        options = "--sites sites --handover . --mount none --settle 0 --rounds 2 --set epochs=1"
        run_fedids(directory, f"compose prepare {options}")
        start_service(f"server --handover . --listen {address} --out out", server_port)
        wait_until(lambda: len(query("fedids_client_model == 1")) == 2)
        wait_until(lambda: len(query("fedids_site_model == 1")) == 2)
        ports = server_port, client_ports[0]
        yield SimpleNamespace(directory=directory, query=query, replicas=replicas, ports=ports)


def test_replayed_verdict_raises_finding_at_other_site(federation):
    assert wait_until(lambda: federation.query('fedids_site_raised_findings{site="site-02"} == 1'))
    assert federation.query('fedids_site_flows{label="malicious"} > 0')


@pytest.mark.parametrize("dashboard", ["federation", "sites", "detection"])
def test_every_panel_has_series_with_its_legend_labels(federation, dashboard):
    for title, target in load_panel_queries(dashboard):
        results = wait_until(lambda target=target: federation.query(target["expr"]))
        for label in re.findall(r"{{(\w+)}}", target["legendFormat"]):
            assert all(label in series["metric"] for series in results), title


def test_alert_rules_use_exported_metrics(federation):
    rules = (DEPLOY / "prometheus/rules/federation.yml").read_text()
    for name in set(re.findall(r"fedids_\w+", rules)):
        assert wait_until(lambda name=name: federation.query(name), 20), name


def test_metrics_pass_promtool(federation):
    for port in federation.ports:
        run_promtool("check", "metrics", input=get_url(f"http://127.0.0.1:{port}/metrics").text)


def test_metrics_are_documented(federation):
    manual = "".join(path.read_text() for path in ROOT.glob("docs/*.md"))
    for port in federation.ports:
        page = get_url(f"http://127.0.0.1:{port}/metrics").text
        assert not [name for name in re.findall(r"# TYPE (fedids_\w+)", page) if name not in manual]


def test_metrics_match_result_file(federation):
    path = federation.directory / "out/metrics.json"
    wait_until(path.exists)
    metrics = json.loads(path.read_text())
    assert metrics["synthetic"]
    assert federation.query("fedids_synthetic == 1")
    assert float(federation.query("fedids_accuracy_ratio")[0]["value"][1]) == metrics["accuracy"]
    assert federation.query('fedids_updates_total{outcome="completed"} == 4')


def test_stopped_replica_is_reported_missing(federation):
    """This test stops a replica, so it must be the last to use `federation`."""
    federation.replicas[0].terminate()
    federation.replicas[0].wait(10)
    [missing] = wait_until(lambda: federation.query("fedids_site_connected == 0"))
    output = run_fedids(federation.directory, "status")
    assert re.search(rf"{missing['metric']['site']} +MISSING", output)
    assert "1 of 2 connected" in output
    assert "synthetic" in output


def test_train_serves_final_metrics_until_scraped(tmp_path):
    port, log = find_free_port(), tmp_path / "train.log"
    arguments = f"train --clients 1 --rounds 1 --set epochs=1 --metrics {port}"
    with run_in_background([*FEDIDS, *arguments.split()], log, cwd=tmp_path) as process:
        wait_until(lambda: "last scrape" in log.read_text())
        page = get_url(f"http://127.0.0.1:{port}/metrics").text
        assert process.wait(15) == 0
    metrics = json.loads((tmp_path / "runs/train/metrics.json").read_text())
    assert f"fedids_accuracy_ratio {metrics['accuracy']}" in page
