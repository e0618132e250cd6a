"""The state machine of a site's secure aggregation sessions, for any integer vector."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from hmac import compare_digest
from pathlib import Path

from fedids_base.errors import FedidsError
from fedids_base.files import write_atomically
from fedids_client.masking.session import MaskingSession
from fedids_common.masking.query_id import compute_query_id
from fedids_common.storage.bundle import BundleFormat
from fedids_common.tensors import Array
from fedids_common.wire.credentials import Credentials
from fedids_proto.v1 import federation_pb2 as pb
from fedids_proto.v1.masking_pb2 import MaskReply, MaskStep, Pledge

FORMAT = BundleFormat("record of masked sums", 1)
MAX_QUERIES = 256  # a server repeats at most a run's initialization, which has under 70 queries
MAX_OPEN_SESSIONS = 4

# Computes a task's result as a flat integer vector, whose dtype sets the modulus of the sum.
type VectorSource = Callable[[pb.Task], Array]


class UnmaskingLog:
    """The sums that a site has agreed to unmask, stored so that they survive a restart."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._query_ids: list[str] = []
        self._commitments: list[Pledge] = []
        if path and path.exists():
            header, _ = FORMAT.unpack(path.read_bytes(), path)
            self._query_ids = header["questions"]
            self._commitments = [Pledge.FromString(bytes.fromhex(c)) for c in header["latest"]]

    def has_answered(self, query_id: bytes) -> bool:
        return query_id.hex() in self._query_ids

    def find(self, session_id: bytes) -> Pledge | None:
        return next((c for c in self._commitments if c.session == session_id), None)

    def add(self, query_id: bytes, commitment: Pledge) -> None:
        query_ids = [*self._query_ids, query_id.hex()][-MAX_QUERIES:]
        commitments = [*self._commitments, commitment][-MAX_OPEN_SESSIONS:]
        if self._path:
            serialized = [c.SerializeToString().hex() for c in commitments]
            header = {"questions": query_ids, "latest": serialized}
            write_atomically(self._path, FORMAT.pack(header, {}), private=True)
        self._query_ids, self._commitments = query_ids, commitments


@dataclass
class _OpenSession:
    session: MaskingSession
    last_step: MaskStep  # the server resends it after a reconnection
    last_reply: MaskReply


class SecureAggregationClient:
    def __init__(self, name: str, path: Path | None, sources: Mapping[str, VectorSource]) -> None:
        self.sources = dict(sources)  # by field name in `Task.body`
        self.credentials: Credentials | None = None
        self._name, self._log = name, UnmaskingLog(path)
        self._sessions: dict[bytes, _OpenSession] = {}

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"sources": {}}  # they refer to the site, which sets them again

    def handle_step(self, task: pb.Task) -> MaskReply:
        step = task.masking
        if commitment := self._log.find(step.session):
            return _build_unmasking_reply(commitment, step)
        # Removed first, so that a failed or out-of-order step ends the session.
        current = self._sessions.pop(step.session, None)
        match current and current.last_step.WhichOneof("step"), step.WhichOneof("step"):
            case _ if current and current.last_step == step:
                session, reply = current.session, current.last_reply
            case None, "advertise":
                session = self._start_session(task)
                reply = MaskReply(advert=session.advertisement)
            case "advertise", "deal" if current:
                session, reply = current.session, current.session.share_keys(step.deal)
            case "deal", "mask" if current:
                session, reply = current.session, current.session.mask_vector(step.mask)
            case "mask", "confirm" if current:
                commitment = current.session.commit_to_survivors(step.confirm)
                self._log.add(current.session.query_id, commitment)
                return _build_unmasking_reply(commitment, step)
            case _:
                raise FedidsError("The site has no session for this step; it may have restarted.")
        others = [s for s in self._sessions.items() if s[1].session.query_id != session.query_id]
        self._sessions = dict(others[1 - MAX_OPEN_SESSIONS :])
        self._sessions[step.session] = _OpenSession(session, step, reply)
        return reply

    def _start_session(self, task: pb.Task) -> MaskingSession:
        query_id, task_type = compute_query_id(task), task.WhichOneof("body") or ""
        if self._log.has_answered(query_id):
            # A second sum of the same vectors without one site would reveal that site's vector.
            raise FedidsError("The site has already answered this query in another masked sum.")
        if not ((source := self.sources.get(task_type)) and self.credentials):
            raise FedidsError(f"The site does not contribute to masked sums of type {task_type}.")
        session_id = task.masking.session
        return MaskingSession(self._name, self.credentials, session_id, query_id, source(task))


def _build_unmasking_reply(commitment: Pledge, step: MaskStep) -> MaskReply:
    if step.HasField("confirm") and step.confirm == commitment.confirm:
        return MaskReply(post=commitment.confirmations)
    received, expected = step.reveal.items, commitment.awaited.items
    match_count = sum(compare_digest(received.get(peer, b""), expected[peer]) for peer in expected)
    if 1 + match_count < commitment.threshold:
        raise FedidsError(f"Under {commitment.threshold} sites confirm this site's survivor list.")
    return MaskReply(post=commitment.shares)
