"""Clients as Docker containers, each of which mounts only its own directory."""

import logging
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from secrets import token_hex
from typing import Any

from fedids_base.errors import FedidsError
from fedids_base.files import write_atomically
from fedids_local.transports.launcher import LaunchSpec

log = logging.getLogger(__name__)
RUN_LABEL = "fedids.train"
IMAGE_USER_ID = 10001


class ContainerLauncher:
    """A launcher whose containers use the host network, so that the server stays on loopback."""

    def __init__(self) -> None:
        import docker

        self._run_id = token_hex(4)
        with _wrap_docker_errors("Cannot reach Docker"):
            self._docker = docker.from_env()

    def start(self, spec: LaunchSpec) -> None:
        from docker.types import DeviceRequest, Mount

        if any(a["scale"] != 1 or a["inflate_row_count"] for a in spec["attackers"].values()):
            raise FedidsError(
                "In a container, attacks can poison only data", "use --transport grpc."
            )
        uses_cuda = spec["compute"]["device"] == "cuda"
        image = os.environ.get("FEDIDS_IMAGE") or f"fedids:{version('fedids')}{'-cuda' * uses_cuda}"
        user, group = (os.getuid(), os.getgid()) if os.getuid() else (IMAGE_USER_ID, IMAGE_USER_ID)
        command = ["client", f"--server={spec['server']}", "--wait=60s", "--state=/site"]
        command += ["--data=/site/flows.parquet", "--token-file=/site/join.token"]
        command += [f"--{key}={value}" for key, value in spec["compute"].items()]
        with _wrap_docker_errors("Docker could not start a site"):
            if not self._docker.images.list(image):
                raise FedidsError(
                    f"There is no image {image}; build it as the Dockerfile describes, "
                    "or name another in FEDIDS_IMAGE."
                )
            for name, directory in spec["directories"].items():
                write_atomically(Path(directory, "join.token"), spec["token"], private=True)
                for path in (Path(directory), *Path(directory).iterdir()):
                    os.chown(path, user, group)
                self._docker.containers.create(
                    image,
                    [*command, f"--name={name}"],
                    name=f"fedids-{self._run_id}-{name}",
                    labels={RUN_LABEL: self._run_id, "fedids.site": name},
                    mounts=[Mount("/site", directory, "bind")],
                    user=f"{user}:{group}",
                    network_mode="host",
                    init=True,
                    read_only=True,
                    tmpfs={"/tmp": ""},
                    cap_drop=["ALL"],
                    security_opt=["no-new-privileges:true"],
                    device_requests=[DeviceRequest(count=1, capabilities=[["gpu"]])] * uses_cuda,
                ).start()

    def poll_failure(self) -> str | None:
        with _wrap_docker_errors("The connection to Docker failed"):
            for container in self._list_containers(status="exited"):
                log.error("%s", container.logs(tail=10).decode(errors="replace").rstrip())
                return f"The client {container.attrs['Labels']['fedids.site']} stopped"
        return None

    def stop(self) -> None:
        with _wrap_docker_errors("Cannot remove the containers"), ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda container: container.remove(force=True), self._list_containers()))

    def _list_containers(self, **filters: str) -> list[Any]:
        filters["label"] = f"{RUN_LABEL}={self._run_id}"
        return list(self._docker.containers.list(all=True, sparse=True, filters=filters))


@contextmanager
def _wrap_docker_errors(message: str) -> Iterator[None]:
    from docker.errors import DockerException
    from requests import RequestException

    try:
        yield
    except (DockerException, RequestException) as error:
        reason = getattr(error, "explanation", None) or "the Docker engine does not respond"
        remedy = "check that `docker run` works, or use --transport grpc."
        raise FedidsError(f"{message} ({reason}).", remedy) from error
