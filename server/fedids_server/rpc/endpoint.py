"""The server's single port, which requires mutual TLS."""

from collections.abc import Sequence

import grpc
from grpc_health.v1 import health, health_pb2_grpc

from fedids_common.wire import channels
from fedids_proto.v1 import federation_pb2_grpc as stubs
from fedids_proto.v1.fleet_pb2_grpc import add_FleetServicer_to_server
from fedids_server.membership.authority import CertificateAuthority
from fedids_server.rpc.service import OperatorService, ServerControls, SiteService


def create_grpc_server(
    listen: str, tls_names: Sequence[str], server: ServerControls
) -> tuple[grpc.aio.Server, str]:
    """Return a gRPC server that is bound to `listen` but not started, and its address."""
    host, port = channels.split_address(listen, "[::]")
    channels.raise_open_file_limit()
    rpc = grpc.aio.server(options=channels.SERVER_OPTIONS)
    stubs.add_FederationServicer_to_server(SiteService(server), rpc)  # type: ignore[arg-type]
    stubs.add_OperatorServicer_to_server(OperatorService(server), rpc)  # type: ignore[arg-type]
    add_FleetServicer_to_server(SiteService(server), rpc)  # type: ignore[arg-type]
    health_pb2_grpc.add_HealthServicer_to_server(health.aio.HealthServicer(), rpc)
    tls = _create_tls_credentials(server.members.authority, tls_names)
    try:
        return rpc, f"{host}:{rpc.add_secure_port(f'{host}:{port}', tls)}"
    except RuntimeError:
        raise channels.create_bind_error(host, port, "--listen") from None


def _create_tls_credentials(
    authority: CertificateAuthority, tls_names: Sequence[str]
) -> grpc.ServerCredentials:
    """Create credentials that gRPC refreshes at each handshake, so a rotation needs no restart."""
    served_authority = ""

    def fetch_configuration() -> grpc.ServerCertificateConfiguration | None:
        nonlocal served_authority
        if served_authority == authority.trusted:
            return None
        credentials = authority.issue_server_credentials(tls_names)
        served_authority = credentials.authority
        pair = credentials.key.encode(), credentials.certificate.encode()
        return grpc.ssl_server_certificate_configuration([pair], credentials.authority.encode())

    initial = fetch_configuration()
    assert initial
    return grpc.dynamic_ssl_server_credentials(
        initial,
        fetch_configuration,  # type: ignore[arg-type]  # the stubs omit None, which gRPC documents
        require_client_authentication=True,
    )
