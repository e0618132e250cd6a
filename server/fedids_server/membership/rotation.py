"""The replacement of the certificate authority at run time. Sites keep their keys and names."""

import logging
from dataclasses import dataclass
from pathlib import Path

from fedids_base.errors import FedidsError
from fedids_server.membership.client_manager import ClientManager, OutdatedCertificateError
from fedids_server.membership.members import MemberStore

log = logging.getLogger(__name__)


@dataclass
class AuthorityRotation:
    """A rotation, which retires the old authority once every member uses the new one."""

    directory: Path
    members: MemberStore
    clients: ClientManager

    def start(self, *, finish: bool) -> list[str]:
        """Start a rotation, or with `finish` force its end. Return the unrotated members."""
        if not self.members.authority.is_rotating:
            if finish:  # starting and finishing at once would lock out every site
                raise FedidsError("No rotation is in progress", "start one without --finish.")
            self.members.authority.rotate()
            log.info("Moving to a new authority.")
            self._force_reconnect()
        unrotated = self.members.list_unrotated()
        self.retire_if_complete(force=finish)
        return unrotated

    def retire_if_complete(self, *, force: bool = False) -> None:
        if self.members.authority.is_rotating and (force or not self.members.list_unrotated()):
            self.members.authority.retire()
            log.info("The old authority is retired.")
            self._force_reconnect()

    def write_operator_credentials(self) -> None:
        self.members.authority.issue_credentials("operator").save(self.directory / "operator.json")

    def _force_reconnect(self) -> None:
        self.write_operator_credentials()
        for connection in self.clients.get_connections().values():
            connection.close(OutdatedCertificateError("The authority has changed."))
