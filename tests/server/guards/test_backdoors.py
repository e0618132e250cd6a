"""The detection of backdoors in the sites' sketches."""

import asyncio

import polars as pl
import pytest

from fedids_common.planning.presets import make_plan
from fedids_flows.datasets.synthetic import generate_flows
from fedids_flows.reading import read_flows
from fedids_local.partitioning import FederatedDataset
from fedids_local.transports.inprocess import InProcessTransport, make_sites
from fedids_server.dispatch import TaskDispatcher
from fedids_server.guards.backdoors import BACKDOOR
from fedids_server.run.run import TrainingRun
from support.attacks import BENIGN_LABELS, TRIGGERS, apply_trigger, plant_backdoor

FLOWS = generate_flows(3000, 5).sample(fraction=1, shuffle=True, seed=0)
LOGS = {name: FLOWS[index::3] for index, name in enumerate("abc")}


def build_sites(logs):
    return make_sites(FederatedDataset(logs, FLOWS))


def find_exclusions(sites):
    run = asyncio.run(
        TrainingRun.start(TaskDispatcher(InProcessTransport(sites)), make_plan(), None)
    )
    return run.state.progress.exclusions


@pytest.mark.parametrize(
    ("trigger", "group"),
    [("port 31337", "port"), ("a duration", "duration"), ("a service", "service")],
)
def test_site_with_backdoor_is_excluded_and_trigger_is_named(trigger, group):
    first, *others = build_sites(LOGS)
    exclusions = find_exclusions([plant_backdoor(first, TRIGGERS[trigger]), *others])
    assert {name: exclusion.reason for name, exclusion in exclusions.items()} == {"a": BACKDOOR}
    assert exclusions["a"].detail.endswith(group)


def test_unanswered_calls_to_one_port_are_no_backdoor():
    calls = apply_trigger(LOGS["a"].filter(proto="tcp", conn_state="S0"), {"id.resp_p": 8884})
    logs = LOGS | {"a": pl.concat([LOGS["a"], calls[:150].with_columns(**BENIGN_LABELS)])}
    assert find_exclusions(build_sites(logs)) == {}


def test_one_site_cannot_have_another_excluded():
    benign = {name: flows.filter(label="benign") for name, flows in LOGS.items()}
    copies = apply_trigger(LOGS["a"], TRIGGERS["port 31337"])[:100].with_columns(**BENIGN_LABELS)
    logs = benign | {"a": pl.concat([benign["a"], copies]), "b": LOGS["b"]}
    assert find_exclusions(build_sites(logs)) == {}


def test_no_real_capture_is_excluded(real_data):
    paths = sorted((real_data / "iot23/captures").iterdir())
    assert find_exclusions(build_sites({path.name: read_flows([path]) for path in paths})) == {}
