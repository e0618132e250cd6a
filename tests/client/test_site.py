import asyncio

import pytest

from fedids_client.dataset import FlowSource
from fedids_client.site import Site
from fedids_common.plan import Plan
from fedids_common.planning.presets import make_plan
from fedids_flows.datasets.synthetic import generate_flows
from fedids_local.partitioning import FederatedDataset
from fedids_local.transports.inprocess import run_in_process
from fedids_proto.v1 import federation_pb2 as pb


@pytest.fixture
def site():
    return Site("north", FlowSource(lambda: [generate_flows(100, 1)]))


@pytest.mark.parametrize("kind", ["strategy", "network", "features", "optimiser"])
def test_site_declines_missing_plugin_by_name(site, kind):
    task = pb.Task(plan=Plan().with_overrides(**{kind: "absent"}).model_dump_json(), survey={})
    assert "called 'absent'" in site.handle(task).declined


def test_site_declines_unmasked_sightings_task(site):
    assert "malformed" in site.handle(pb.Task(plan=Plan().model_dump_json(), sight={})).declined


class RestartingSite(Site):
    """A site that starts again from its state directory for each task."""

    def handle(self, task):
        self.__init__(self.name, self.flow_source, self.model_path.parent)
        return super().handle(task)


@pytest.mark.parametrize("options", [{"local_parameters": ["output.*"]}, {"strategy": "ditto"}])
def test_personal_weights_survive_restarts(site, tmp_path, options):
    plan, dataset = make_plan(rounds=3, **options), FederatedDataset({}, generate_flows(50, 2))
    expected, actual = (
        asyncio.run(run_in_process(plan, dataset, [member])).site_models["north"].groups
        for member in (site, RestartingSite("north", site.flow_source, tmp_path))
    )
    for name, array in expected["parameters"].items():
        assert (actual["parameters"][name] == array).all()
