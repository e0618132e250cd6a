"""Sites behind a proxy that routes by TLS server name."""

import contextlib
import socket
import ssl

from fedids_client.identity import Identity
from support.sites import SHORT_RUN_OPTIONS, get_error_line, read_model_number
from support.stack import Stack, TcpRelay, wait_until


class SniProxy(TcpRelay):
    """A proxy that routes each connection by its TLS server name, without decrypting it."""

    def __init__(self, routes):
        self._routes = routes
        super().__init__("127.0.0.1:1")

    def finish_request(self, client, address):
        names, hello = [], ssl.MemoryBIO()
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.sni_callback = lambda _, name, __: names.append(name)
        size = 5 + int.from_bytes(client.recv(5, socket.MSG_PEEK | socket.MSG_WAITALL)[3:])
        hello.write(client.recv(size, socket.MSG_PEEK | socket.MSG_WAITALL))
        with contextlib.suppress(ssl.SSLError):
            context.wrap_bio(hello, ssl.MemoryBIO(), server_side=True).do_handshake()
        if names and names[0] in self._routes:
            self._routes[names[0]].finish_request(client, address)


def test_proxy_routes_two_federations_by_tls_server_name(stack):
    with Stack(stack.directory / "other") as other:
        server = stack.start_server(*SHORT_RUN_OPTIONS, "--proxy", "a.example.org:443")
        other.start_server("--proxy", "b.example.org:443")
        assert "--server a.example.org:443 --tls-name a.example.org" in server.output
        with TcpRelay(stack.address) as a, TcpRelay(other.address) as b:
            routes = {"a.example.org": a, "b.example.org": b, "c.example.org": a}
            with SniProxy(routes) as proxy:
                Identity(
                    other.directory / "b", "b", (other.state_directory / "join.token").read_text()
                ).ensure_credentials(proxy.address, "b.example.org")
                options = "--server", proxy.address, "--tls-name"
                stack.start_client("north", *options, "a.example.org")
                wait_until(lambda: read_model_number(stack.directory / "north"))
                misconfigured = stack.start_client("south", *options, "c.example.org")
                assert "--proxy c.example.org" in get_error_line(misconfigured)
