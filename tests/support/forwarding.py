"""Sites that follow a log and forward their cases, as processes or within the test's process."""

from contextlib import closing

from fedids_client.case_forwarder import add_changes
from fedids_detection.fleet.sites import SiteHealth
from fedids_detection.fleet.snapshot import read_digests, read_snapshot
from fedids_detection.store import SensorStore
from fedids_proto.v1.fleet_pb2 import CaseUpload
from fedids_server.fleet.service import register_site, save_upload
from support.traffic import format_zeek_log, merge_flows

HEALTH = SiteHealth(accepts_verdicts=True, shares=True, is_responsive=True, flow_age=5)


def append_flows(stack, name, *parts):
    header, rows = format_zeek_log(merge_flows(*parts), stack.directory)
    with (stack.directory / f"{name}.log").open("ab") as log:
        log.writelines([header, *rows])


def start_sensor_client(stack, name, *options):
    token_options = "--token-file", stack.state_directory / "join.token", "--name", name
    paths = "--state", stack.directory / name, "--watch", stack.directory / f"{name}.log"
    return stack.run("client", "--server", stack.address, *token_options, *paths, *options)


def read_snapshots(state):
    with closing(SensorStore(state)) as store:
        return [read_snapshot(store, *item) for item in read_digests(store).items()]


def forward_snapshots(store, site, snapshots, health=HEALTH, **fields):
    """Store `snapshots` as the server does for `site`, and return the reasons for refusals."""
    register_site(store, site)
    cases = [snapshot.model_dump_json(warnings=False) for snapshot in snapshots]
    return save_upload(
        store, site, CaseUpload(cases=cases, health=health.model_dump_json(), **fields)
    )


def sync_site(store, site, state):
    """Send the server's `store` what the site in `state` sends when it connects."""
    upload = CaseUpload(health=HEALTH.model_dump_json())
    with SensorStore(state) as site_store:
        add_changes(site_store, register_site(store, site), upload)
    assert not save_upload(store, site, upload)
