import os

import pytest

from fedids_flows.datasets.synthetic import generate_flows
from fedids_flows.writing import write_flows

FLOWS = generate_flows(1500, 3)


def test_train_refuses_to_replace_existing_model(fedids, tmp_path):
    (tmp_path / "model.fedids").write_bytes(b"an earlier model")
    assert "--overwrite" in fedids("train", "--out", ".", ok=False).stderr
    assert (tmp_path / "model.fedids").read_bytes() == b"an earlier model"


def test_docker_transport_reports_unreachable_engine(fedids, tmp_path):
    env = os.environ | {"DOCKER_HOST": f"unix://{tmp_path}/absent.sock"}
    assert "Cannot reach Docker" in fedids("train", "--transport=docker", ok=False, env=env).stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("missing.csv", "missing.csv does not exist"),
        ("empty.csv", "empty.csv"),
        ("benign.csv", "only one class, benign"),
        ("malicious.csv", "only one class, malicious"),
        ("benign.csv table.csv", "give one kind only"),
        ("--set features=[1]", "not a valid features"),
        ("--fraction 2", "2.0 is not a valid fraction"),
        ("--rounds many", "--rounds"),
        ("--preset exp9", "no preset called 'exp9'"),
        ("--partition random", "There is no partition called 'random'"),
        ("--set epoch=2", "no setting epoch"),
        ("--transport pigeon", "no transport called 'pigeon'"),
    ],
)
def test_invalid_input_prints_one_line_and_writes_nothing(fedids, tmp_path, arguments, cause):
    (tmp_path / "empty.csv").touch()
    FLOWS.select("duration", "orig_pkts", "label").write_csv(tmp_path / "table.csv")
    for label in ("benign", "malicious"):
        write_flows(FLOWS.filter(label=label), tmp_path / f"{label}.csv")
    result = fedids("train", "--transport", "inprocess", *arguments.split(), ok=False)
    assert cause in result.stderr
    assert len(result.stderr.splitlines()) == 1
    assert not (tmp_path / "runs").exists()


def test_personalised_run_names_worst_site_and_replaces_site_models(fedids, tmp_path):
    write_flows(FLOWS, tmp_path / "flows.csv")
    (tmp_path / "personalised").mkdir()
    (tmp_path / "personalised/earlier.fedids").touch()
    arguments = "flows.csv --out . --transport inprocess --clients 2 --rounds 1 --strategy ditto"
    assert "--overwrite" in fedids("train", *arguments.split(), ok=False).stderr
    output = fedids("train", *arguments.split(), "--overwrite").stdout
    assert "The worst site, by balanced accuracy, is site-0" in output
    assert {path.stem for path in tmp_path.glob("personalised/*")} == {"site-01", "site-02"}
