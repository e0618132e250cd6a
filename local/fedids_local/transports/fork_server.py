"""The fork server of `ProcessLauncher`. It never starts gRPC itself, so forking is safe."""

import gc
import json
import logging
import multiprocessing
import os
import signal
import sys
from contextlib import suppress
from functools import partial
from importlib import import_module
from multiprocessing.connection import wait
from pathlib import Path

import onnx  # noqa: F401
import onnxruntime  # noqa: F401  # imported once here instead of in each client
import polars as pl

from fedids_base.errors import FedidsError
from fedids_client.connection import ServerConnection
from fedids_client.dataset import FlowSource
from fedids_client.identity import Identity
from fedids_client.site import Site
from fedids_common.plugins import deserialize_plugins
from fedids_common.training.compiled_engine import load_libtorch
from fedids_common.training.compute import ComputeConfig
from fedids_local.attacks import Attack, UpdatePoisoning
from fedids_local.transports.launcher import CONVERSATIONS_FILE, LaunchSpec


def run_client(name: str, spec: LaunchSpec) -> None:
    directory = Path(spec["directories"][name])
    # The file holds a valid flow table, so `stream_flows` and its import of pyarrow are needless.
    flows_path, path = directory / "flows.parquet", directory / CONVERSATIONS_FILE
    read = partial(pl.read_parquet, path, glob=False) if path.exists() else None
    source = FlowSource(lambda: [pl.read_parquet(flows_path, glob=False)], conversations=read)
    try:
        site = Site(name, source, directory, ComputeConfig(**spec["compute"]))
        if attack := spec["attackers"].get(name):
            site.extra_postprocessors.append(UpdatePoisoning(Attack(**attack)))
        identity = Identity(directory, name, spec["token"])
        ServerConnection(spec["server"], identity, site, connect_timeout=60).run()
    except FedidsError as error:
        sys.exit(f"{name}: {error}")


def main() -> None:
    logging.basicConfig(format="%(message)s", level=logging.ERROR)
    with suppress(OSError):  # only the compiled engine needs it, and reports its absence
        load_libtorch()
    if not (line := sys.stdin.readline()):
        return
    spec: LaunchSpec = json.loads(line)
    for module in spec["preload"]:
        import_module(module)
    deserialize_plugins(bytes.fromhex(spec["plugins"]))
    gc.freeze()  # otherwise garbage collection would write to, and so copy, every shared page
    gc.enable()
    context, names_by_sentinel = multiprocessing.get_context("fork"), {}
    try:
        for name in spec["directories"]:
            (client := context.Process(target=run_client, args=(name, spec), name=name)).start()
            names_by_sentinel[client.sentinel] = name
        while sys.stdin.fileno() not in (ready := wait([sys.stdin.fileno(), *names_by_sentinel])):
            exited = [sentinel for sentinel in names_by_sentinel if sentinel in ready]
            print(*map(names_by_sentinel.pop, exited), flush=True)
    finally:
        children = multiprocessing.active_children()
        for child in children:
            child.kill()
        for child in children:
            child.join()
    # This also kills any compiler that a client started, and skips torch's slow shutdown.
    os.killpg(0, signal.SIGKILL)
