"""Subprocesses, network namespaces and a real Prometheus for the deployment tests."""

import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path
from secrets import token_hex

import pytest
import requests
import yaml

from support import stack
from support.stack import find_free_port

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"
FEDIDS = [sys.executable, "-m", "fedids"]


def require_tool(tool, package):
    """Skip the test if `tool` is missing. CI installs every tool, so there the test fails."""
    if not shutil.which(tool):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"no {tool}; install {package}")
    return tool


def wait_until(condition, timeout=120):
    """Poll `condition`, at a rate that suits HTTP requests and subprocess calls."""
    return stack.wait_until(condition, timeout=timeout, interval=0.1)


@contextmanager
def run_in_background(command, log, **options):
    with log.open("a") as file:
        process = subprocess.Popen(list(map(str, command)), stdout=file, stderr=file, **options)
    try:
        yield process
    finally:
        process.kill()
        process.wait()
        print(f"--- {log.name}\n{log.read_text()[-2000:]}")


def get_url(url, **params):
    with requests.Session() as session:
        session.trust_env = False  # no proxy for loopback
        return session.get(url, params=params, timeout=10)


def query_prometheus(port, expression):
    """Return the series of `expression`, or an empty list while Prometheus is starting."""
    with suppress(requests.ConnectionError):
        response = get_url(f"http://127.0.0.1:{port}/api/v1/query", query=expression)
        if response.status_code != 503:
            assert response.ok, response.text
            return response.json()["data"]["result"]
    return []


@contextmanager
def run_alertmanager(directory, webhook_url):
    """Run an Alertmanager that posts each alert to `webhook_url` at once, and yield its port."""
    route = {"receiver": "test", "group_by": ["..."], "group_wait": "0s", "group_interval": "1s"}
    receivers = [{"name": "test", "webhook_configs": [{"url": webhook_url}]}]
    path, port = directory / "alertmanager.yml", find_free_port()
    path.write_text(yaml.safe_dump({"route": route, "receivers": receivers}))
    command = [require_tool(*2 * ["prometheus-alertmanager"]), f"--config.file={path}"]
    command += [f"--web.listen-address=127.0.0.1:{port}", "--cluster.listen-address="]
    command += [f"--storage.path={directory}/alertmanager"]
    with run_in_background(command, directory / "alertmanager.log"):
        yield port


@contextmanager
def run_prometheus(directory, jobs, alertmanager_port=None):
    """Run the shipped configuration on `jobs` (name to loopback ports); yield a query function.

    With `alertmanager_port`, the rules fire without their delays, which promtool tests.
    """
    config = yaml.safe_load((DEPLOY / "prometheus/prometheus.yml").read_text())
    config["global"]["scrape_interval"] = "500ms"
    config["rule_files"] = [str(DEPLOY / "prometheus" / name) for name in config["rule_files"]]
    if alertmanager_port:
        for path in DEPLOY.glob("prometheus/rules/*.yml"):
            (directory / f"{path.stem}.rules").write_text(re.sub(r" for: .*", "", path.read_text()))
        config["rule_files"], config["global"]["evaluation_interval"] = ["*.rules"], "500ms"
        targets = [{"targets": [f"127.0.0.1:{alertmanager_port}"]}]
        config["alerting"] = {"alertmanagers": [{"static_configs": targets}]}
    assert jobs.keys() <= {job["job_name"] for job in config["scrape_configs"]}
    config["scrape_configs"] = [
        {"job_name": job, "static_configs": [{"targets": [f"127.0.0.1:{p}" for p in ports]}]}
        for job, ports in jobs.items()
    ]
    (directory / "prometheus.yml").write_text(yaml.safe_dump(config))
    port = find_free_port()
    command = [require_tool("prometheus", "prometheus"), f"--web.listen-address=127.0.0.1:{port}"]
    command += [f"--config.file={directory}/prometheus.yml", f"--storage.tsdb.path={directory}/db"]
    with run_in_background(command, directory / "prometheus.log"):
        yield lambda expression: query_prometheus(port, expression)


def run_promtool(*arguments, **options):
    command = [require_tool("promtool", "prometheus"), *arguments]
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr


def load_panel_queries(dashboard):
    panels = json.loads((DEPLOY / f"grafana/dashboards/{dashboard}.json").read_text())["panels"]
    return [(panel["title"], query) for panel in panels for query in panel.get("targets", [])]


@pytest.fixture
def hosts():
    """Command prefixes for two isolated network namespaces, connected by a veth pair."""
    ip, names = require_tool("ip", "iproute2"), [f"fedids-{token_hex(3)}" for _ in range(2)]
    if subprocess.run([ip, "netns", "add", names[0]], capture_output=True).returncode:
        pytest.skip("creating a network namespace requires root")
    try:
        steps = [f"netns add {names[1]}"]
        steps += [f"-n {names[0]} link add cable type veth peer name cable netns {names[1]}"]
        for number, name in enumerate(names, 1):
            steps += [f"-n {name} address add 10.77.0.{number}/24 dev cable"]
            steps += [f"-n {name} link set {link} up" for link in ("cable", "lo")]
        for step in steps:
            subprocess.run([ip, *step.split()], check=True)
        yield [[ip, "netns", "exec", name] for name in names]
    finally:
        for name in names:
            subprocess.run([ip, "netns", "delete", name])
