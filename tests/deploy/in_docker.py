"""`make test-compose`: the real Dockerfile and Compose file, on a real Docker engine.

COMPOSE_FLAGS is added to every `docker compose up`.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import time
from pathlib import Path
from secrets import token_hex

import docker
import pytest

from support.monitoring import FEDIDS, ROOT, find_free_port, query_prometheus, wait_until

IMAGE, SENSOR_IMAGE = "fedids:test", "fedids:test-sensor"
OWNER_UID = os.getuid() or 1234  # owns the checkout; neither root nor the containers' user
pytestmark = pytest.mark.timeout(1500)


@pytest.fixture(scope="module")
def engine():
    engine = docker.from_env()
    base = re.search(r"^FROM (\S+)", (ROOT / "Dockerfile").read_text(), re.MULTILINE)[1]
    for tag, target in ((IMAGE, "full"), (SENSOR_IMAGE, "sensor")):
        subprocess.run(["docker", "build", "-q", "-t", tag, "--target", target, ROOT], check=True)
        size = engine.images.get(tag).attrs["Size"]
        added = [size - image.attrs["Size"] for image in engine.images.list(base)]
        print(f"{tag}: {size / 1e6:.0f} MB", *(f"({n / 1e6:.0f} MB over its base)" for n in added))
    return engine


class ComposeProject:
    """A Compose project in `directory`, which gets a copy of the deployment files."""

    def __init__(self, engine, directory):
        self.engine, self.directory, self.name = engine, directory, f"fedids-test-{token_hex(3)}"
        shutil.copytree(ROOT / "deploy", directory / "deploy")
        for name in ("docker-compose.yml", "Dockerfile"):
            shutil.copy(ROOT / name, directory)
        for path in (directory, *directory.rglob("*")):
            os.chown(path, OWNER_UID, -1)
        self.results_directory = directory / "runs/compose"
        self.env = {
            "FEDIDS_IMAGE": IMAGE,
            "FEDIDS_PROMETHEUS_PORT": find_free_port(),
            "FEDIDS_GRAFANA_PORT": find_free_port(),
        }

    def run_compose(self, *arguments, ok=True):
        env = os.environ | {key: str(value) for key, value in self.env.items()}
        command = ["docker", "compose", "--project-name", self.name, *arguments]
        result = subprocess.run(
            command, cwd=self.directory, env=env, capture_output=True, text=True
        )
        assert (result.returncode == 0) == ok, result.stderr
        return result.stdout

    def start(self, client_count, ok=True):
        flags = shlex.split(os.environ.get("COMPOSE_FLAGS", ""))
        self.run_compose("up", "--detach", f"--scale=client={client_count}", *flags, ok=ok)

    def list_containers(self, service=None):
        labels = [f"com.docker.compose.project={self.name}"]
        labels += [f"com.docker.compose.service={service}"] if service else []
        return self.engine.containers.list(all=True, filters={"label": labels})

    def read_logs(self, service):
        return "".join(container.logs().decode() for container in self.list_containers(service))

    def wait_for_round(self, round_number):
        for line in self.list_containers("server")[0].logs(stream=True, follow=True):
            if f"Round {round_number}/".encode() in line:
                return
        pytest.fail("the server stopped")

    def wait_for_metrics(self):
        wait_until((self.results_directory / "model.fedids").exists, 900)
        return json.loads((self.results_directory / "metrics.json").read_text())

    def get_status(self):
        return json.loads(self.run_compose("exec", "-T", "server", "fedids", "status", "--json"))

    def query(self, expression):
        return query_prometheus(self.env["FEDIDS_PROMETHEUS_PORT"], expression)


@pytest.fixture
def project(engine, tmp_path):
    project = ComposeProject(engine, tmp_path)
    yield project
    (tmp_path / "compose.log").write_text(project.run_compose("logs", "--timestamps"))
    project.run_compose("down", "--volumes")


def get_partition_name(container):
    return re.findall(r"Holding the partition (\S+)\.", container.logs().decode())[-1]


def measure_private_megabytes(container):
    """Sum the private (unshared) memory of all processes in `container`."""
    script = "grep -h ^Private_ /proc/[0-9]*/smaps_rollup"
    sizes = re.findall(r"(\d+) kB", container.exec_run(["sh", "-c", script]).output.decode())
    return sum(map(int, sizes)) * 1024 / 1e6


def test_timed_run_of_twenty_clients(project, real_data):
    project.env["FEDIDS_DATA"] = real_data / "iot23/iot23-10k.csv"
    started = time.monotonic()
    project.start(20)
    metrics = project.wait_for_metrics()
    print(f"\nFrom up to model: {time.monotonic() - started:.0f} s")
    memory = sorted(map(measure_private_megabytes, project.list_containers("client")))
    print(f"Unshared memory of a client: median {memory[10]:.0f} MB, maximum {memory[-1]:.0f} MB")
    print(f"Test accuracy: {metrics['accuracy']:.2%}")
    assert (metrics["sites"], metrics["synthetic"], metrics["rows"]) == (20, False, 2000)
    assert metrics["accuracy"] > metrics["majority_accuracy"]
    # The replay: one site's verdict raises findings at two others, and sightings suppress an alert.
    wait_until(
        lambda: len(project.query('fedids_detect_alerts_total{signal="confirmed"} == 1')) == 2, 300
    )
    wait_until(lambda: project.query("sum(fedids_site_spared_alerts) == 1"), 300)
    assert project.get_status()["model"] == 1
    for service in ("server", "client", "watch"):
        wait_until(lambda s=service: {c.health for c in project.list_containers(s)} == {"healthy"})
    project.run_compose("stop")  # a container that needs over 10 s is killed, with code 137
    assert {c.attrs["State"]["ExitCode"] for c in project.list_containers()} <= {0, 143}


def test_twenty_clients_survive_client_and_server_kill(project, real_data):
    project.env["FEDIDS_DATA"] = real_data / "iot23/iot23-10k.csv"
    project.start(20)
    project.wait_for_round(2)
    clients, [server] = project.list_containers("client"), project.list_containers("server")
    killed, partition = clients[7], get_partition_name(clients[7])
    killed.kill()
    assert not (project.results_directory / "model.fedids").exists()
    killed.start()
    wait_until(lambda: server.logs().decode().count(f"{partition} has connected") == 2)
    server.kill()
    assert not (project.results_directory / "model.fedids").exists()
    server.start()

    metrics, names = project.wait_for_metrics(), [f"site-{n:02}" for n in range(1, 21)]
    assert sorted(map(get_partition_name, clients)) == names
    assert get_partition_name(killed) == partition
    assert "Resuming after round" in project.read_logs("server")
    rounds = [(record["round"], record["completed"]) for record in metrics["history"]]
    assert rounds == [(n + 1, names) for n in range(metrics["plan"]["rounds"])]
    wait_until(lambda: len(project.query("up == 1")) == len(project.query("up")) == 21)
    wait_until(lambda: len(project.query("fedids_client_model == 1")) == 20)
    wait_until(lambda: project.query(f"fedids_accuracy_ratio == {metrics['accuracy']}"))


def test_single_replica_with_external_client_and_reset(project, fedids, tmp_path):
    address = f"127.0.0.1:{find_free_port()}"
    project.env |= {
        "FEDIDS_PUBLISH": address,
        "FEDIDS_ROUNDS": 3,
        "FEDIDS_PARTITION": "centralized",
    }
    project.start(1)
    metrics = project.wait_for_metrics()
    assert (metrics["sites"], metrics["synthetic"], metrics["plan"]["epochs"]) == (1, True, 1)
    assert (
        project.results_directory.stat().st_uid
        == project.results_directory.parent.stat().st_uid
        == OWNER_UID
    )

    [server], [client] = project.list_containers("server"), project.list_containers("client")
    for container, secret in ((server, "flows.parquet"), (client, "authority.json")):
        assert container.exec_run("id -u").output == b"10001\n"
        find = "find / -path /proc -prune -o -name join.token -print -o -name {} -print"
        assert secret not in container.exec_run(find.format(secret)).output.decode()
    published = [
        b for c in project.list_containers() for port in c.ports.values() for b in port or ()
    ]
    assert {binding["HostIp"] for binding in published} == {"127.0.0.1"}

    project.run_compose("exec", "-T", "server", "fedids", "token", "--token-file=/tmp/one.token")
    token = project.run_compose("exec", "-T", "server", "cat", "/tmp/one.token")
    fedids("data", "generate", "--out", "own.log")
    join = f"client --server {address} --token {token} --data own.log --name outsider"
    external_client = subprocess.Popen([*FEDIDS, *join.split()], cwd=tmp_path)
    try:
        wait_until((tmp_path / "state/client/model.fedids").exists)
        project.run_compose("exec", "-T", "server", "fedids", "retrain")
        wait_until(lambda: project.get_status()["sites"]["outsider"]["rows"])
        wait_until(lambda: project.get_status()["phase"] == "idle")
    finally:
        external_client.kill()
        external_client.wait()

    first_model = (project.results_directory / "model.fedids").read_bytes()
    project.run_compose("down")
    project.env["FEDIDS_PARTITION"] = "iid"
    project.start(1, ok=False)
    assert "down --volumes" in project.read_logs("prepare")
    project.run_compose("down", "--volumes")
    project.start(1)
    assert project.wait_for_metrics()["run"] != metrics["run"]
    assert [path.read_bytes() for path in tmp_path.glob("runs/compose-*/model.fedids")] == [
        first_model
    ]


def test_restart_resumes_and_reports_unassigned_partition(project, real_data):
    project.env |= {"FEDIDS_DATA": real_data / "iot23/captures", "FEDIDS_PARTITION": "by-file"}
    project.env["FEDIDS_SET"] = "epochs=1 rounds=100"
    project.start(3)
    project.wait_for_round(2)
    project.run_compose("down")
    assert not (project.results_directory / "model.fedids").exists()

    project.start(2)
    wait_until(lambda: "No client holds site-03" in project.read_logs("watch"))
    project.start(4)
    metrics = project.wait_for_metrics()
    assert "Resuming after round" in project.read_logs("server")
    assert [len(record["completed"]) for record in metrics["history"]] == [3] * 100
    wait_until(lambda: project.read_logs("client").count("stands by") == 1)


def test_docker_transport_mounts_one_partition_per_container(engine, tmp_path):
    command = [*FEDIDS, "train", "--transport=docker", "--clients=3", "--rounds=3", "--out=out"]
    train = subprocess.Popen(command, cwd=tmp_path, env=os.environ | {"FEDIDS_IMAGE": IMAGE})

    def list_sites():
        return engine.containers.list(all=True, sparse=True, filters={"label": "fedids.train"})

    containers = wait_until(lambda: len(sites := list_sites()) == 3 and sites)
    assert train.wait(300) == 0
    mounts = [[Path(mount["Source"]).name for mount in c.attrs["Mounts"]] for c in containers]
    assert sorted(mounts) == [["site-01"], ["site-02"], ["site-03"]]
    assert json.loads((tmp_path / "out/metrics.json").read_text())["delivered"] == 3
    assert not list_sites()


def test_sensor_image_detects_without_torch(engine, fedids, tmp_path):
    fedids("data", "generate", "--out", "conn.log")
    fedids("train", "conn.log", "--transport=inprocess", "--rounds=5", "--out=.")
    tmp_path.chmod(0o755)
    options = {"remove": True, "network_mode": "none", "volumes": [f"{tmp_path}:/in:ro"]}
    installed = engine.containers.run(SENSOR_IMAGE, "-m pip freeze", entrypoint="python", **options)
    assert b"onnxruntime" in installed
    assert b"torch" not in installed
    alerts = engine.containers.run(SENSOR_IMAGE, "detect /in/model.fedids /in/conn.log", **options)
    assert {json.loads(line)["event_type"] for line in alerts.splitlines()} == {"alert"}
