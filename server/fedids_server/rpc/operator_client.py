"""The client of the Operator service."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import grpc

from fedids_base.errors import FedidsError
from fedids_common.wire.channels import open_channel
from fedids_common.wire.credentials import Credentials
from fedids_proto.v1 import federation_pb2 as pb
from fedids_proto.v1 import sharing_pb2 as share_pb
from fedids_proto.v1.federation_pb2_grpc import OperatorStub

TIMEOUT_SECONDS = 20


class OperatorClient:
    """A client of the server that is running on `state_directory`."""

    def __init__(self, state_directory: Path) -> None:
        self._directory, proxy_path = state_directory, state_directory / "proxy"
        if not (state_directory / "address").exists():
            message = f"No server has run in {state_directory}"
            raise FedidsError(message, "give its state directory with --state.")
        self.address = (state_directory / "address").read_text()
        self.proxy = proxy_path.read_text() if proxy_path.exists() else None

    def get_status(self) -> dict[str, Any]:
        with self._connect() as stub:
            return dict(json.loads(stub.Status(pb.Nothing(), TIMEOUT_SECONDS).json))

    def issue_token(self, seconds: float, uses: int = 0) -> str:
        with self._connect() as stub:
            return stub.IssueToken(pb.TokenTerms(seconds=seconds, uses=uses), TIMEOUT_SECONDS).text

    def revoke(self, name: str) -> None:
        with self._connect() as stub:
            stub.Revoke(pb.SiteName(name=name), TIMEOUT_SECONDS)

    def rotate(self, *, finish: bool = False) -> list[str]:
        with self._connect() as stub:
            return list(stub.Rotate(pb.Rotation(finish=finish), TIMEOUT_SECONDS).names)

    def update_controllers(
        self, withdraw: Sequence[str] = (), restore: Sequence[str] = ()
    ) -> list[dict[str, Any]]:
        with self._connect() as stub:
            request = share_pb.Ruling(withdraw=withdraw, restore=restore)
            return list(json.loads(stub.Controllers(request, TIMEOUT_SECONDS).json))

    def retrain(self) -> None:
        with self._connect() as stub:
            stub.Retrain(pb.Nothing(), TIMEOUT_SECONDS)

    def rollback(self, number: int = 0) -> int:
        with self._connect() as stub:
            return stub.RollBack(pb.ModelNumber(number=number), TIMEOUT_SECONDS).number

    def publish(self, number: int = 0) -> int:
        with self._connect() as stub:
            return stub.Publish(pb.ModelNumber(number=number), TIMEOUT_SECONDS).number

    @contextmanager
    def _connect(self) -> Iterator[OperatorStub]:
        host, _, port = self.address.rpartition(":")
        address = f"127.0.0.1:{port}" if host in ("[::]", "0.0.0.0") else self.address
        with open_channel(address, Credentials.load(self._directory / "operator.json")) as channel:
            try:
                yield OperatorStub(channel)
            except grpc.RpcError as error:
                if error.code() == grpc.StatusCode.FAILED_PRECONDITION:
                    raise FedidsError(error.details() or "") from None
                message = f"The server of {self._directory} does not answer at {address}"
                raise FedidsError(message, "start it with `fedids server`.") from None
