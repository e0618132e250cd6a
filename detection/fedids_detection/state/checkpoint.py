"""The part of a sensor's state that is no table: log positions and a few inferences."""

from dataclasses import dataclass, field

from pydantic import ConfigDict, TypeAdapter

from fedids_base.errors import FedidsError
from fedids_detection.enrichment.home_net import InferredNetworks
from fedids_detection.enrichment.uplink import UplinkState
from fedids_detection.store import SensorStore
from fedids_flows.tailing.rotation import LogPosition


@dataclass
class Checkpoint:
    __pydantic_config__ = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    positions: dict[str, LogPosition] = field(default_factory=dict)  # in live logs, by path
    row_counts: dict[str, tuple[int, ...]] = field(default_factory=dict)  # see `ingest.resume`
    home: InferredNetworks = field(default_factory=InferredNetworks)
    uplink: UplinkState = field(default_factory=UplinkState)
    routers: set[str] = field(default_factory=set)  # MACs that stand for many devices
    spared: set[str] = field(default_factory=set)  # hashes of the findings that sightings prevented
    last_device_id: int = 0
    newest: float | None = None  # the end of the latest flow

    @staticmethod
    def load(store: SensorStore) -> Checkpoint:
        try:
            return CHECKPOINT_ADAPTER.validate_json(store.get_metadata("checkpoint") or "{}")
        except ValueError:
            raise FedidsError(f"{store.path} is damaged; restore it from a copy.") from None

    def save(self, store: SensorStore) -> None:
        store.set_metadata("checkpoint", CHECKPOINT_ADAPTER.dump_json(self).decode())


CHECKPOINT_ADAPTER = TypeAdapter(Checkpoint)
