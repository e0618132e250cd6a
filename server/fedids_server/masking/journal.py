"""Masked sums on disk. A site answers a query only once, so a restart must not repeat it."""

from pathlib import Path
from secrets import token_hex

import numpy as np

from fedids_base.files import write_atomically
from fedids_common.plan import Plan
from fedids_common.storage import bundle
from fedids_proto.v1 import masking_pb2 as mask_pb

FORMAT = bundle.BundleFormat("masked sum", 1)
RUN_ID_FILE = "agreeing"


class SumJournal:
    """The sums by query id. Without a `directory` they are kept only in memory."""

    def __init__(self, directory: Path | None = None) -> None:
        self._directory = directory
        self._sums: dict[bytes, mask_pb.Sealed] = {}
        for path in directory.glob("*.fedids") if directory else ():
            _, groups = FORMAT.unpack(path.read_bytes(), path)
            sealed = mask_pb.Sealed.FromString(groups["sum"]["sealed"].tobytes())
            self._sums[bytes.fromhex(path.stem)] = sealed

    def open_nested(self, name: str) -> SumJournal:
        """Return the journal `name`, whose sums and run id are independent of these."""
        return SumJournal(self._directory and self._directory / name)

    def get(self, query_id: bytes) -> mask_pb.Sealed | None:
        return self._sums.get(query_id)

    def put(self, query_id: bytes, sealed: mask_pb.Sealed) -> None:
        if self._directory:
            content = np.frombuffer(sealed.SerializeToString(), np.uint8)
            packed = FORMAT.pack({}, {"sum": {"sealed": content}})
            write_atomically(self._directory / f"{query_id.hex()}.fedids", packed, private=True)
        self._sums[query_id] = sealed

    def get_run_id(self, plan: Plan) -> str:
        """Return a run id for `plan` that, like its sums, survives restarts until released."""
        if not self._directory:
            return token_hex(8)
        path, plan_json = self._directory / RUN_ID_FILE, plan.model_dump_json()
        stored = FORMAT.unpack(path.read_bytes(), path)[0] if path.exists() else {}
        if stored.get("plan") != plan_json:
            self.discard_except()
            stored = {"plan": plan_json, "run": token_hex(8)}
            write_atomically(path, FORMAT.pack(stored, {}))
        return str(stored["run"])

    def release_run_id(self) -> None:
        """Delete the stored run id, once the run has a checkpoint or has been abandoned."""
        if self._directory:
            (self._directory / RUN_ID_FILE).unlink(missing_ok=True)

    def discard_except(self, *query_ids: bytes) -> None:
        for query_id in self._sums.keys() - query_ids:
            self.discard(query_id)

    def discard(self, query_id: bytes) -> None:
        self._sums.pop(query_id, None)
        if self._directory:
            (self._directory / f"{query_id.hex()}.fedids").unlink(missing_ok=True)
