"""gRPC options and addresses, shared so that the server and the client agree."""

import re
import resource
import socket

import grpc

from fedids_base.errors import FedidsError
from fedids_common.wire.credentials import Credentials
from fedids_common.wire.versions import MAX_MESSAGE_BYTES

DEFAULT_PORT = 50051
MAX_CONNECTIONS = 4096
PING_SECONDS = 15
# The federation's CA issues this name only to its server, so any address can be used to reach it.
SERVER_NAME = "fedids-server"
SITE_NAME_PATTERN = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,57}")

_TLS_NAME = "grpc.ssl_target_name_override"  # sent in the handshake, and checked in the certificate
_COMMON_OPTIONS = [
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.keepalive_time_ms", PING_SECONDS * 1000),
    ("grpc.keepalive_timeout_ms", 2 * PING_SECONDS * 1000),
    ("grpc.http2.ping_timeout_ms", 2 * PING_SECONDS * 1000),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_pings_without_data", 0),
]
SERVER_OPTIONS = [
    *_COMMON_OPTIONS,
    ("grpc.http2.min_ping_interval_without_data_ms", PING_SECONDS * 1000 // 3),
    ("grpc.so_reuseport", 0),
    ("grpc.max_allowed_incoming_connections", MAX_CONNECTIONS),
    ("grpc.max_concurrent_streams", 4),
    ("grpc.max_connection_idle_ms", 60_000),
    # gRPC cancels calls at random once 1,000 wait, as happens after a server restart.
    ("grpc.server.max_pending_requests", MAX_CONNECTIONS),
    ("grpc.server.max_pending_requests_hard_limit", 2 * MAX_CONNECTIONS),
]
CLIENT_OPTIONS = [
    *_COMMON_OPTIONS,
    (_TLS_NAME, SERVER_NAME),
    ("grpc.enable_http_proxy", 0),  # proxy variables meant for the web would capture LAN traffic
    ("grpc.use_local_subchannel_pool", 1),  # a new channel does not inherit an earlier backoff
]


def raise_open_file_limit() -> None:
    """Raise the soft limit on open files, usually 1,024, to allow `MAX_CONNECTIONS`."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(2 * MAX_CONNECTIONS, hard)), hard))


def create_channel_credentials(credentials: Credentials) -> grpc.ChannelCredentials:
    pems = credentials.authority, credentials.key, credentials.certificate
    return grpc.ssl_channel_credentials(*(pem.encode() for pem in pems))


def open_channel(address: str, credentials: Credentials, name: str = SERVER_NAME) -> grpc.Channel:
    options = list((dict(CLIENT_OPTIONS) | {_TLS_NAME: name}).items())
    return grpc.secure_channel(address, create_channel_credentials(credentials), options)


def normalize_tls_name(host: str) -> str:
    """Convert `host` to a TLS server name, which must be an ASCII host name."""
    name = host.lower().removesuffix(".")
    if not re.fullmatch(r"([a-z0-9_-]{1,63}\.)*[a-z][a-z0-9_-]{0,62}", name) or len(name) > 253:
        raise FedidsError(f"{host!r} is not a valid TLS server name, such as ids.example.org.")
    return name


def split_address(address: str, default_host: str = "") -> tuple[str, int]:
    """Parse HOST:PORT or [IPv6]:PORT, or a bare port if `default_host` is set."""
    host, _, port = address.rpartition(":")
    host = host or default_host
    is_valid = re.fullmatch(r"[\w.-]+|\[[\w:.%]+\]", host) and re.fullmatch(r"[0-9]{1,5}", port)
    if not is_valid or int(port) > 65535:
        raise FedidsError(f"{address!r} is not an address; write HOST:PORT, or [IPv6]:PORT.")
    return host, int(port)


def create_bind_error(host: str, port: int, option: str) -> FedidsError:
    """Bind `host` and `port` again to find the cause of a failure, which gRPC does not report."""
    cause = "it is not available"
    try:
        family = socket.AF_INET6 if "[" in host else socket.AF_INET
        socket.create_server((host.strip("[]"), port), family=family).close()
    except OSError as error:
        cause = str(error.strerror).partition(" (")[0].lower()
    remedy = f"choose another with {option}."
    return FedidsError(f"Cannot listen on {host}:{port} ({cause})", remedy)
