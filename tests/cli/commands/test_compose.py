import logging

import pytest
import typer
import yaml

from fedids.commands.options import PartitionArguments, PlanArguments
from fedids.main import app
from fedids_base.errors import FedidsError
from fedids_base.files import lock_state_directory
from fedids_flows.datasets.synthetic import generate_flows
from fedids_flows.reading import read_flows
from fedids_flows.writing import write_flows
from fedids_local.compose.preparation import ComposeServerConfig
from fedids_local.compose.volume import PartitionVolume
from support.monitoring import ROOT

FLOWS = generate_flows(1000, 0)
LISTED_ADDRESS = FLOWS.filter(label="benign")["id.resp_h"].mode().sort()[0]
FILE_OPTIONS = {"known-bad": "bad.txt", "grouping": "groups.toml"}


def run_prepare(directory, file_options):
    paths = {"sites": ".", "handover": ".", "mount": "flows.csv", "data": "flows.csv"}
    arguments = [f"--{key}={directory / name}" for key, name in (paths | file_options).items()]
    command = typer.main.get_command(app)
    command(["compose", "prepare", "--settle=0", *arguments], standalone_mode=False)


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    """A directory in which `compose prepare` has run for one replica."""
    directory = tmp_path_factory.mktemp("compose")
    write_flows(FLOWS, directory / "flows.csv")
    (directory / "bad.txt").write_text(LISTED_ADDRESS)
    (directory / "groups.toml").write_text('dos = ["DDoS"]')
    with lock_state_directory(directory / "lobby/replica"):
        run_prepare(directory, FILE_OPTIONS)
    return directory


def test_prepare_labels_known_bad_flows_malicious(prepared):
    flows = read_flows([PartitionVolume(prepared).get_flows_path("site-01")])
    assert set(flows.filter(flows["id.resp_h"] == LISTED_ADDRESS)["label"]) == {"malicious"}


def test_prepare_passes_grouping_to_server(prepared):
    plan = PlanArguments(grouping=prepared / "groups.toml").to_plan()
    expected = ComposeServerConfig(plan, clients=1, synthetic=True)
    assert ComposeServerConfig.load(prepared) == expected


def test_prepare_resumes_with_same_options(prepared, caplog):
    with caplog.at_level(logging.INFO, "fedids_local"):
        run_prepare(prepared, FILE_OPTIONS)
    assert "Resuming" in caplog.text


@pytest.mark.parametrize(("kept", "absent"), [("known-bad", "grouping"), ("grouping", "known_bad")])
def test_prepare_refuses_to_resume_without_an_option(prepared, kept, absent):
    with pytest.raises(FedidsError, match=f"created with {absent}"):
        run_prepare(prepared, {kept: FILE_OPTIONS[kept]})


def test_compose_file_forwards_every_plan_and_partition_option():
    service = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]["prepare"]
    forwarded = {entry.partition("=")[0] for entry in service["environment"]}
    options = vars(PlanArguments()) | vars(PartitionArguments())
    assert forwarded > {f"FEDIDS_{name.upper()}" for name in options}
