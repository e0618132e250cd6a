"""`fedids client`: builds a site from its options and runs it until the process stops."""

import logging
import math
import signal
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from prometheus_client.registry import Collector

from fedids_base.errors import FedidsError, get_choice
from fedids_base.files import lock_state_directory
from fedids_client.case_forwarder import CaseForwarder
from fedids_client.connection import ServerConnection
from fedids_client.dataset import FlowSource
from fedids_client.flow_sources import create_file_source, create_watched_source
from fedids_client.identity import Identity, SiteRejectedError
from fedids_client.intel_client import INTEL_TYPES, IntelClient
from fedids_client.metrics import SiteCollector
from fedids_client.received_lists import ReceivedLists
from fedids_client.site import Site
from fedids_client.verdict_notifier import notify_new_verdicts
from fedids_common.training.compute import ComputeConfig
from fedids_common.wire import channels
from fedids_common.wire.exporter import serve_metrics
from fedids_detection.cases.outbox import Outbox, get_stdout_writer
from fedids_detection.health import ServerLink
from fedids_detection.ingest.live import LiveRunner
from fedids_detection.labels.labeler import TrainingLabeler
from fedids_detection.metrics import SensorCollector
from fedids_detection.notifications.endpoints import create_endpoints
from fedids_detection.notifications.notifier import deliver_notifications
from fedids_detection.options import SensorOptions
from fedids_detection.sensor import Sensor
from fedids_detection.store import SensorStore
from fedids_flows.label_rules import LabelRules

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ClientOptions:
    server: str
    state: Path
    data: list[Path]
    token: str | None = field(default=None, repr=False)
    name: str | None = None
    tls_name: str | None = None
    label_rules: LabelRules = field(default_factory=LabelRules)
    watch: list[Path] = field(default_factory=list)
    share: bool = False
    forward_cases: bool = False
    accept_verdicts: bool = False
    ignore: list[str] = field(default_factory=list)  # types of intel
    accept_lists: list[str] = field(default_factory=list)
    notify: list[str] = field(default_factory=list, repr=False)
    retain: float | None = None
    sensor: SensorOptions = field(default_factory=SensorOptions)
    compute: ComputeConfig = field(default_factory=ComputeConfig)
    max_rows: int | None = None
    max_epsilon: float | None = None
    require_secure: bool = False
    metrics: str | None = None
    console: str | None = None
    wait: float | None = None
    pin: int = 0
    once: bool = False
    relabel: bool = True  # whether new verdicts trigger a run

    @property
    def has_sensor(self) -> bool:
        return bool(self.watch or self.sensor.interfaces)


def run_client(options: ClientOptions) -> None:
    channels.split_address(options.server)
    tls_name = channels.normalize_tls_name(options.tls_name or channels.SERVER_NAME)
    _validate_options(options)
    endpoints = create_endpoints(options.notify)
    flow_source = _create_flow_source(options)
    with lock_state_directory(options.state), ExitStack() as stack:
        identity = Identity(options.state, options.name, options.token)
        limits = options.max_rows, options.max_epsilon, options.require_secure
        site = Site(identity.name, flow_source, options.state, options.compute, *limits)
        collectors: list[Collector] = [SiteCollector(site)]
        timeout, intel, refusal = options.wait, None, None
        if options.has_sensor and site.model_path:
            has_privacy_limit = options.max_epsilon is not None or options.require_secure
            hide_time = has_privacy_limit and not options.share
            store = stack.enter_context(closing(SensorStore(options.state)))
            lists = ReceivedLists(options.state, options.accept_lists)
            sensor = Sensor(store, lists.extend_options(options.sensor))
            sensor.retain = options.retain
            sensor.keeps_calls = options.share and not options.data
            stack.enter_context(deliver_notifications(options.state, endpoints, site.name))
            intel = IntelClient(
                sensor, options.state, options.share, hide_time, options.ignore, lists
            )
            intel.attach(site)
            if options.forward_cases:
                intel.forwarder = CaseForwarder(sensor, options.state, options.accept_verdicts)
            outbox = Outbox(store, get_stdout_writer(), rate_limited=True, site=site.name)
            collectors += [SensorCollector(sensor, outbox)] if options.metrics else []
            if options.console:
                from fedids_console.server import serve_embedded_console

                stack.enter_context(serve_embedded_console(options.state, options.console))

            def get_link() -> ServerLink:
                return ServerLink(options.server, site.name, site.stats.connected, refusal)

            runner = LiveRunner(sensor, options.watch, site.model_path, outbox, get_link)
            stack.enter_context(_run_in_thread(runner.run))
            timeout = math.inf if timeout is None else timeout  # detection needs no server
        connection = ServerConnection(
            options.server, identity, site, timeout, options.pin, options.once, tls_name, intel
        )
        if flow_source and options.relabel:
            notify = partial(notify_new_verdicts, options.state, connection)
            stack.enter_context(_run_in_thread(notify))
        with serve_metrics(options.metrics, *collectors):
            try:
                connection.run()
            except SiteRejectedError as error:
                if options.once or not (options.has_sensor and identity.credentials):
                    raise
                log.error("%s The sensor goes on detecting with its current model.", error)
                refusal = str(error)
                threading.Event().wait()


def _validate_options(options: ClientOptions) -> None:
    if (name := options.name) is not None and not channels.SITE_NAME_PATTERN.fullmatch(name):
        raise FedidsError(f"--name must be 1-58 letters, digits, dots or hyphens, got {name!r}.")
    for intel_type in options.ignore:
        get_choice("--ignore", intel_type, dict.fromkeys(INTEL_TYPES))
    sensor_options = {
        "--share": options.share,
        "--calibrate": options.sensor.calibrate,
        "--console": options.console,
        "--forward-cases": options.forward_cases,
        "--accept-list": options.accept_lists,
        "--notify": options.notify,
        "--retain": options.retain,
    }
    for option, value in sensor_options.items():
        if value and not options.has_sensor:
            raise FedidsError(f"{option} needs a sensor", "add --watch LOG.")
    if options.accept_verdicts and not options.forward_cases:
        raise FedidsError("--accept-verdicts needs --forward-cases", "add it.")


@contextmanager
def _run_in_thread(target: Callable[[threading.Event], None]) -> Iterator[None]:
    """Run `target(stop)` on a thread. If it ends early, terminate the client too."""
    stop = threading.Event()

    def terminate_client(_: Future[None]) -> None:
        if not stop.is_set():
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)

    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(target, stop)
        try:
            future.add_done_callback(terminate_client)
            yield
        finally:
            stop.set()
            future.result()


def _create_flow_source(options: ClientOptions) -> FlowSource | None:
    """Return the training data. A sensor with no `data` trains only if `share` is set."""
    labeler = TrainingLabeler(options.label_rules, options.sensor, options.state)
    if options.data or not options.has_sensor:
        return create_file_source(options.data, labeler)
    return create_watched_source(options.watch, labeler) if options.share else None
