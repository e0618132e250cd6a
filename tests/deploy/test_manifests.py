import re
import subprocess
import tomllib
from importlib.metadata import version

import kubernetes_validate
import pytest
import typer
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from fedids.main import app
from support.monitoring import DEPLOY, FEDIDS, ROOT, require_tool

COMPOSE = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())


def list_options(*path):
    command = typer.main.get_command(app)
    for name in path:
        command = command.commands[name]
    return {option.opts[0] for option in command.params}


def to_option_name(variable):
    return "--" + variable.partition("=")[0].removeprefix("FEDIDS_").lower().replace("_", "-")


@pytest.mark.parametrize("component", ["server", "clients"])
def test_kubernetes_manifests_match_schema_and_cli(component):
    build_command = [
        require_tool("kustomize", "kustomize"),
        "build",
        DEPLOY / "kubernetes" / component,
    ]
    objects = {
        item["kind"]: item for item in yaml.safe_load_all(subprocess.check_output(build_command))
    }
    for item in objects.values():
        kubernetes_validate.validate(item, "1.33", strict=True)
    pod = (objects.get("StatefulSet") or objects["DaemonSet"])["spec"]["template"]["spec"]
    [container] = pod["containers"]
    command, *flags = container["args"]
    variables = [*objects["ConfigMap"]["data"], *(entry["name"] for entry in container["env"])]
    used_options = {flag.partition("=")[0] for flag in flags} | set(map(to_option_name, variables))
    assert used_options <= list_options(command)
    assert container["envFrom"][0]["configMapRef"] == {
        "name": objects["ConfigMap"]["metadata"]["name"]
    }
    assert version("fedids") in container["image"]


@pytest.mark.parametrize(
    ("service", "command"),
    [("prepare", "compose prepare"), ("server", "server"), ("client", "client")],
)
def test_compose_variables_are_cli_options(service, command):
    options = list_options(*command.split())
    options |= (
        list_options("compose", "replica") if service == "client" else set()
    )  # which calls it
    assert set(map(to_option_name, COMPOSE[service]["environment"])) <= options


def test_compose_server_and_client_share_only_token_volume():
    def list_volume_sources(service):
        volumes = COMPOSE[service]["volumes"]
        return {v.split(":")[0] if isinstance(v, str) else v["source"] for v in volumes}

    assert list_volume_sources("server") == {"server", "handover", "invitation", "./runs/compose"}
    assert list_volume_sources("client") == {"sites", "invitation"}


def test_compose_images_are_pinned():
    assert f"fedids:{version('fedids')}" in COMPOSE["server"]["image"]
    for name, service in COMPOSE.items():
        assert re.search(r":v?\d+\.\d+\.\d+", service["image"]), name


def test_compose_publishes_ports_on_loopback_only():
    for name, service in COMPOSE.items():
        assert all("127.0.0.1:" in port for port in service.get("ports", [])), name


def test_compose_overrides_user_only_for_results():
    assert {name for name, service in COMPOSE.items() if "user" in service} <= {"results"}


def test_python_version_is_consistent():
    python = (ROOT / ".python-version").read_text().strip()
    docker_versions = re.findall(r"python:?(3\.\d+)", (ROOT / "Dockerfile").read_text())
    assert {*docker_versions, PROJECT["tool"]["mypy"]["python_version"]} == {python}
    assert PROJECT["project"]["requires-python"] == f">={python}"
    assert PROJECT["tool"]["ruff"]["target-version"] == f"py{python.replace('.', '')}"


def list_requirements():
    project = PROJECT["project"]
    return map(Requirement, project["dependencies"] + project["optional-dependencies"]["pcap"])


def test_dependencies_are_pinned_within_their_ranges():
    lines = (ROOT / "constraints.txt").read_text().splitlines()
    pins = dict(line.split("==") for line in lines if not line.startswith("#"))
    pins = {canonicalize_name(name): pin for name, pin in pins.items()}
    for requirement in list_requirements():
        assert pins[canonicalize_name(requirement.name)] in requirement.specifier, requirement


def test_sensor_dependencies_are_subset_of_project_dependencies():
    names = {requirement.name for requirement in list_requirements()}
    assert set(PROJECT["dependency-groups"]["sensor"]) < names


def test_systemd_unit_is_valid(tmp_path):
    text = (DEPLOY / "systemd/fedids-client.service").read_text()
    unit_path = tmp_path / "fedids-client.service"
    unit_path.write_text(text.replace("/opt/fedids/bin/fedids", FEDIDS[0]))
    command = [require_tool("systemd-analyze", "systemd"), "verify", unit_path]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, unit_path.name in result.stderr) == (0, False), result.stderr
