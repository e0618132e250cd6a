import time
from contextlib import closing

import numpy as np
import pytest

import fedids
from fedids_common.intel import PrevalenceFilter, build_peer_sketch
from fedids_detection.intel import export, feed
from fedids_detection.store import SensorStore
from fedids_detection.times import DAY
from support.traffic import detect_alerts, make_flows, make_sensor, merge_flows


class SharingSite:
    """A sensor, and a second connection to its store such as the intel client has."""

    def __init__(self, state, store):
        self.state, self.store, self.sensor = state, store, make_sensor(state=state)
        export.set_sharing_enabled(store, True)

    def detect(self, *parts, **options):
        """Return the numbers of the signals that `parts` raise."""
        flows = merge_flows(*parts) if parts else make_flows(0, 0)
        alerts = detect_alerts(flows, sensor=self.sensor, **options)
        return [alert["alert"]["signature_id"] % 100 for alert in alerts]

    def receive(self, controllers=(), common=(), lifetime=DAY):
        until, bits = time.time() + lifetime, np.packbits(build_peer_sketch(common, 1)).tobytes()
        feed.save_sightings(self.store, PrevalenceFilter(1, bits), until)
        feed.save_controllers(self.store, [(*entry, until) for entry in dict(controllers).items()])

    def record_verdict(self, verdict, **options):
        return fedids.verdict(self.state, fedids.cases(self.state)[0]["id"], verdict, **options)

    def restart(self, **options):
        self.sensor.store.close()
        self.sensor = make_sensor(state=self.state, **options)


@pytest.fixture
def site(tmp_path):
    with closing(SensorStore(tmp_path)) as store:
        yield (site := SharingSite(tmp_path, store))
        site.sensor.store.close()
