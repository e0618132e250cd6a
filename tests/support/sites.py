"""Fake sites and helpers for server tests. A `prepare` function runs in the forked process."""

import os
import signal
import threading
from datetime import timedelta
from pathlib import Path
from queue import SimpleQueue

import grpc
import pytest

from fedids_common.model.file import Model
from fedids_common.wire import channels
from fedids_proto.v1 import federation_pb2 as pb
from fedids_proto.v1.federation_pb2_grpc import FederationStub
from support.fleet import build_hello, enrol_site, make_minimal_reply
from support.stack import TIMEOUT_SECONDS

SHORT_RUN_OPTIONS = "--rounds", 2, "--set", "epochs=1"
MINIMAL_PRESET_OPTIONS = "--preset", "exp1"  # no novelty model and no validation set


class FakeSite:
    """An enrolled site on a real connection. With `manual`, the test replies to train tasks."""

    def __init__(self, stack, name, manual=False):
        self.credentials, self._manual = enrol_site(stack, name), manual
        self._channel = channels.open_channel(stack.address, self.credentials)
        self._outbox, self._train_tasks, self._errors = SimpleQueue(), SimpleQueue(), SimpleQueue()
        self._outbox.put(build_hello(self.credentials))
        self.call = FederationStub(self._channel).Work(iter(self._outbox.get, None))
        self.call.initial_metadata()
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self):
        try:
            for task in self.call:
                if self._manual and task.HasField("train"):
                    self._train_tasks.put(task)
                else:
                    self.send(make_minimal_reply(task))
        except grpc.RpcError as error:
            self._errors.put(error)

    def wait_for_train_task(self):
        return self._train_tasks.get(timeout=TIMEOUT_SECONDS)

    def send(self, reply):
        self._outbox.put(pb.FromSite(reply=reply))

    def wait_for_error(self):
        return self._errors.get(timeout=TIMEOUT_SECONDS)

    def close(self):
        self.call.cancel()
        self._outbox.put(None)
        self._channel.close()


def get_error_line(command):
    """Wait for `command` to fail, and return its single error message."""
    assert command.wait() == 1, command.output
    (error,) = (line for line in command.output.splitlines() if line.startswith("Error: "))
    assert command.output.endswith(f"{error}\n")
    return error


def read_model_number(directory):
    path = directory / "model.fedids"
    return Model.load(path).header.number if path.exists() else 0


def read_weights(directory):
    groups = Model.load(directory / "model.fedids").groups
    return {(g, n): array.tobytes() for g in groups for n, array in groups[g].items()}


def kill_at_each_new_write(log_path: Path):
    """Send SIGKILL just before and just after the first atomic write of each file."""
    replace = os.replace

    def kill_if_new(event):
        if event not in log_path.read_text().splitlines():
            log_path.write_text(f"{log_path.read_text()}{event}\n")
            os.kill(os.getpid(), signal.SIGKILL)

    def replace_and_kill(temporary_path, path):
        is_published = (Path(path).parent / "model.fedids").exists()
        name = Path(path).name + " again" * (is_published and "checkpoint" in str(path))
        kill_if_new(f"before {name}")
        replace(temporary_path, path)
        kill_if_new(f"after {name}")

    os.replace = replace_and_kill


def patch_module_attribute(module, name, value):
    setattr(__import__(module, fromlist=[name]), name, value)


def shorten_certificates(seconds):
    from fedids_server.membership.authority import CertificateAuthority

    issue_certificate = CertificateAuthority.issue_certificate
    CertificateAuthority.issue_certificate = lambda self, role, key, lifetime: issue_certificate(
        self, role, key, timedelta(seconds=seconds) if role.startswith("site:") else lifetime
    )


def limit_connections(count):
    key, options = "grpc.max_allowed_incoming_connections", channels.SERVER_OPTIONS
    options[options.index((key, channels.MAX_CONNECTIONS))] = key, count


def shorten_ping_interval():
    """Divide the client's ping interval, and the server's minimum for it, by 100."""
    for options, interval in (
        (channels.CLIENT_OPTIONS, "grpc.keepalive_time_ms"),
        (channels.SERVER_OPTIONS, "grpc.http2.min_ping_interval_without_data_ms"),
    ):
        options[:] = [(key, value // 100 if key == interval else value) for key, value in options]


def capture_rpc_error(call, *arguments):
    with pytest.raises(grpc.RpcError) as error_info:
        call(*arguments)
    return error_info.value


def wait_for_idle(stack, model_number):
    return stack.wait_for_status(lambda s: (s["phase"], s["model"]) == ("idle", model_number))
