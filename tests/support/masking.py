"""In-process sites that add a fixed vector to every masked sum."""

import asyncio
import os
import signal
from pathlib import Path

import numpy as np

from fedids_client.site import Site
from fedids_proto.v1 import federation_pb2 as pb
from fedids_server.dispatch import SiteDisconnectedError, TaskDispatcher
from fedids_server.masking.masked_sum import compute_masked_sum
from fedids_server.membership.authority import CertificateAuthority

STEPS = "advertise", "deal", "mask", "confirm", "reveal"


class ServerKilled(BaseException):
    """A simulated crash of the server process."""


class VectorSites:
    """A transport where sites leave at their `dropout_steps` and `modify_task` edits tasks."""

    def __init__(self, directory: Path, count, dtype=np.uint16, length=50):
        rng, limits = np.random.default_rng(count), np.iinfo(dtype)
        self.names = [f"site-{number:04}" for number in range(count)]
        self.vectors = {n: rng.integers(limits.min, limits.max, length, dtype) for n in self.names}
        self.directory, self.template = directory, np.zeros(length, dtype)
        self.authority = CertificateAuthority(directory / "authority.json")
        self.sites, self.dropout_steps, self.disconnected, self.messages = {}, {}, set(), []
        self.modify_task = lambda name, task: None
        for name in self.names:
            self.restart(name)

    def restart(self, name):
        self.sites[name] = site = Site(name, None, self.directory / name)
        site.secure_aggregation.credentials = self.authority.issue_credentials(f"site:{name}")
        site.secure_aggregation.sources["survey"] = lambda _: self.vectors[name]

    def list_available(self):
        return sorted(set(self.names) - self.disconnected)

    async def send_task(self, name, task):
        if self.dropout_steps.get(name) == get_step(task):
            self.disconnected.add(name)
        if name in self.disconnected:
            raise SiteDisconnectedError
        self.modify_task(name, task)
        reply = self.sites[name].handle(task)
        self.messages.append((name, task, reply))
        return reply

    def compute_sum(self, run="run", **options):
        tasks = dict.fromkeys(self.list_available(), pb.Task(run=run, survey=pb.Task.Survey()))
        return asyncio.run(
            compute_masked_sum(TaskDispatcher(self), tasks, self.template, **options)
        )

    def sum_unmasked(self, names):
        return np.sum([self.vectors[name] for name in names], 0, self.template.dtype)

    def get_messages(self, step):
        return {
            name: (task, reply) for name, task, reply in self.messages if get_step(task) == step
        }


def get_step(task):
    return task.masking.WhichOneof("step")


def kill_after_each_new_step(log_path):
    """Send SIGKILL after the first replies to each step of each type of masked sum."""
    collect, current = TaskDispatcher.collect, {}

    async def collect_and_kill(self, tasks, parse):
        results = await collect(self, tasks, parse)
        if (task := next(iter(tasks.values()), None)) and (step := get_step(task)):
            current["body"] = task.WhichOneof("body") or current.get("body")
            event = f"{current['body']} {step}"
            if current["body"] in ("summarise", "train") and event not in log_path.read_text():
                log_path.write_text(f"{log_path.read_text()}{event}\n")
                os.kill(os.getpid(), signal.SIGKILL)
        return results

    TaskDispatcher.collect = collect_and_kill
