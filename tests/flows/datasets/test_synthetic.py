from polars.testing import assert_frame_equal

from fedids_flows.datasets.synthetic import generate_flows
from fedids_flows.labels import map_labels_to_classes


def test_generated_flows_depend_only_on_seed(flows):
    assert_frame_equal(flows, generate_flows(200, seed=3))
    assert not flows.drop("uid").equals(generate_flows(200, seed=4).drop("uid"))


def test_generated_flows_are_in_time_order(flows):
    assert flows["ts"].is_sorted()


def test_generated_flows_have_several_classes(flows):
    assert set(map_labels_to_classes(flows, "four-class")) == {"benign", "dos", "probe", "botnet"}


def test_generate_command_writes_seeded_log(fedids, zeek_log, tmp_path):
    process = fedids("data", "generate", "--out", "conn.log", "--rows", 200, "--seed", 3)
    assert "synthetic" in process.stdout
    assert (tmp_path / "conn.log").read_text() == zeek_log


def test_generate_command_does_not_overwrite(fedids, write_file):
    write_file("old", "conn.log")
    assert "exists already" in fedids("data", "generate", "--out", "conn.log", ok=False).stderr
