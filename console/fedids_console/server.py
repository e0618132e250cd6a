"""The console's HTTP server, which runs on a background thread and uses TLS beyond loopback."""

import asyncio
import ipaddress
import logging
import os
import secrets
import socket
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

from cryptography.hazmat.primitives.hashes import SHA256
from hypercorn.asyncio import serve
from hypercorn.config import Config

from fedids_base.errors import FedidsError
from fedids_base.files import write_atomically
from fedids_common.wire.channels import create_bind_error, split_address
from fedids_console.app import create_app
from fedids_console.authentication import RequestAuthenticator
from fedids_console.certificate import ensure_certificate, list_names
from fedids_detection.store import SensorStore

log = logging.getLogger(__name__)
MAX_BODY_BYTES = 1 << 20
CERTIFICATE_FILE_NAME, LINK_FILE_NAME = "console.pem", "console.link"


@contextmanager
def serve_console(
    state: Path,
    address: str,
    option: str,
    *,
    demo: bool = False,
    public_url: str | None = None,
    accounts_only: bool = False,
) -> Iterator[str]:
    """Serve `state` on `address`, [HOST:]PORT, and yield its link.

    The link holds a new secret unless `accounts_only` is set. `public_url` replaces its host and
    port, and `option` names the command-line option in an error.
    """
    host, port = split_address(address, "127.0.0.1")
    try:
        family = socket.AF_INET6 if "[" in host else socket.AF_INET
        listener = socket.create_server((host.strip("[]"), port), family=family)
    except OSError:
        raise create_bind_error(host, port, option) from None
    with listener:
        bound = ipaddress.ip_address(listener.getsockname()[0])
        host = socket.gethostname() if bound.is_unspecified else host
        origin = f"{'http' if bound.is_loopback else 'https'}://{host}:{listener.getsockname()[1]}"
        origin = _parse_origin(public_url) if public_url else origin
        config, hosts = _create_config(), [urlsplit(origin).hostname or ""]
        if not bound.is_loopback:
            config.certfile = config.keyfile = str(state / CERTIFICATE_FILE_NAME)
            certificate = ensure_certificate(state / CERTIFICATE_FILE_NAME, hosts[0])
            hosts += [str(name.value).lower() for name in list_names(certificate)]
            fingerprint = certificate.fingerprint(SHA256()).hex()
            log.info("The console's certificate has the SHA-256 fingerprint %s.", fingerprint)
        if accounts_only:
            with SensorStore(state, create_fleet=True) as store:
                store.set_metadata("console", origin)  # for the links of accounts
        config.bind = [f"fd://{listener.detach()}"]
    secret = None if accounts_only else secrets.token_urlsafe(24)
    https_host = hosts[0] if origin.startswith("https:") else None
    authenticator = RequestAuthenticator(secret, hosts, bound.is_loopback, https_host)
    app = create_app(state, authenticator, demo=demo)
    stop: Future[None] = Future()

    async def serve_until_stopped() -> None:
        # A handshake that a browser aborts, as it does for an unknown certificate, is no error.
        asyncio.get_running_loop().set_exception_handler(lambda _, event: log.debug("%s", event))
        await serve(app, config, shutdown_trigger=lambda: asyncio.wrap_future(stop), mode="wsgi")

    thread = threading.Thread(target=asyncio.run, args=(serve_until_stopped(),), daemon=True)
    thread.start()
    try:
        yield f"{origin}/?token={secret}" if secret else origin
    finally:
        stop.set_result(None)
        thread.join()


@contextmanager
def serve_embedded_console(state: Path, address: str) -> Iterator[None]:
    """Serve `--console`, and log the link, since standard output is reserved for alerts."""
    with serve_console(state, address, "--console") as link:
        log.info("The console is at %s", conceal_link(state, link))
        yield


def conceal_link(state: Path, link: str) -> str:
    """Return `link`, or under systemd save it in `state` and describe that file instead."""
    if "JOURNAL_STREAM" not in os.environ or os.isatty(2):
        return link
    write_atomically(state / LINK_FILE_NAME, link + "\n", private=True)
    return f"the link in {state / LINK_FILE_NAME}"


def _create_config() -> Config:
    config = Config()
    config.alpn_protocols, config.wsgi_max_body_size = ["http/1.1"], MAX_BODY_BYTES
    config.errorlog = logging.getLogger("hypercorn")  # Its default would log at the level INFO.
    config.read_timeout = config.ssl_handshake_timeout = 30
    return config


def _parse_origin(url: str) -> str:
    scheme, _, address = url.rstrip("/").lower().partition("://")
    try:
        split_address(address if address.rpartition(":")[2].isdecimal() else f"{address}:0")
        if scheme in ("http", "https"):
            return f"{scheme}://{address}"
    except FedidsError:
        pass
    raise FedidsError(f"--console-url must be like https://ids.example.org:8470, got {url!r}.")
