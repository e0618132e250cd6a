"""The volumes of a Compose stack whose server was killed after round 3 of 6, with two replicas."""

import json
import re
from functools import partial
from pathlib import Path

import yaml

from support.stack import set_environment
from support.stored import read_last_round

FIXTURE = "v1/compose"
SERVICES = yaml.safe_load((Path(__file__).parents[2] / "docker-compose.yml").read_text())[
    "services"
]
ENVIRONMENT = {
    "FEDIDS_DATA": "/srv/synthetic.parquet",
    "FEDIDS_ROUNDS": "6",
    "FEDIDS_SET": "hidden=[8]",
}
MOUNTS = {name: name for name in ("sites", "handover", "invitation", "results")}
MOUNTS |= {"state": "server", "data": "data.parquet"}


def start_service(stack, service):
    """Run a service's command with its variables, on local directories and a loopback port."""

    def localize_path(text):
        pattern = rf"^/({'|'.join(MOUNTS)})\b"
        return re.sub(pattern, lambda mount: str(stack.directory / MOUNTS[mount[1]]), text)

    variables = {}
    for entry in SERVICES[service]["environment"]:
        # `${NAME:+PATH}` is empty, since ENVIRONMENT names no such file.
        name, _, value = entry.partition("${")[0].partition("=")
        is_listener = name.startswith(("FEDIDS_METRICS", "FEDIDS_CONSOLE"))  # on a fixed port
        if (value := localize_path(value) or ENVIRONMENT.get(name)) and not is_listener:
            variables[name] = value
    variables |= {"FEDIDS_SERVER": stack.address, "FEDIDS_LISTEN": stack.address}
    command = map(localize_path, SERVICES[service]["command"].split())
    return stack.run(*command, prepare=partial(set_environment, variables))


def test_services_resume_from_stored_volumes(stored, assert_released_scores):
    last_round = read_last_round(stored)
    prepare = start_service(stored, "prepare")
    assert prepare.wait() == 0, prepare.output
    server = start_service(stored, "server")
    server.wait_for_output("A site joins with")
    start_service(stored, "client")
    start_service(stored, "client")

    status = stored.wait_for_status(lambda status: status["phase"] == "idle")
    assert (sorted(status["sites"]), status["model"]) == (last_round["completed"], 1)
    metrics = json.loads((stored.directory / "results/metrics.json").read_text())
    assert metrics["history"][2]["seconds"] == last_round["seconds"], "round 3 was trained again"
    assert_released_scores(stored.directory / "results/model.fedids")
