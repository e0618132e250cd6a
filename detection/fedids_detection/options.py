"""The options of a sensor, for `fedids detect` and `fedids client --watch` alike."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import polars as pl

from fedids_base.errors import FedidsError
from fedids_detection.rules.scores import sample_calibration_flows
from fedids_flows.networks import Network, parse_network
from fedids_flows.reading import stream_flows


@dataclass(frozen=True)
class SensorOptions:
    allowlists: Sequence[Path] = ()
    known_bad: Sequence[Path] = ()
    home: Sequence[str] = ()
    calibrate: Sequence[Path] = ()
    mapping: Mapping[str, str] = field(default_factory=dict)
    interfaces: Sequence[str] = ()
    skips_bad_feeds: bool = False  # so that a failed download cannot stop a live sensor's start

    @property
    def list_paths(self) -> dict[str, Sequence[Path]]:
        return {"known-bad": self.known_bad, "allowlist": self.allowlists}

    def read_calibration_flows(self) -> pl.DataFrame | None:
        if not self.calibrate:
            return None
        return sample_calibration_flows(stream_flows(self.calibrate, mapping=self.mapping))

    def parse_home_networks(self) -> list[Network]:
        try:
            return [parse_network(text) for value in self.home for text in value.split(",")]
        except ValueError as error:
            raise FedidsError(f"--home-net {error}; write it as in 192.0.2.0/24.") from None
