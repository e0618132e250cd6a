"""The HTTP endpoint for Prometheus metrics."""

from collections.abc import Iterator
from contextlib import contextmanager

from prometheus_client import CollectorRegistry, ProcessCollector, start_http_server
from prometheus_client.registry import Collector

from fedids_common.wire.channels import create_bind_error, split_address


@contextmanager
def serve_metrics(address: str | None, *collectors: Collector) -> Iterator[None]:
    """Serve `collectors` on `address`: HOST:PORT, a port on loopback, or None to disable."""
    if address is None:
        yield
        return
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    for collector in collectors:
        registry.register(collector)
    host, port = split_address(address, "127.0.0.1")
    try:
        server, _ = start_http_server(port, host.strip("[]"), registry)
    except OSError:
        raise create_bind_error(host, port, "--metrics") from None
    try:
        yield
    finally:
        server.shutdown()
        server.server_close()
