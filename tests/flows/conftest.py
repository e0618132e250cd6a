import pytest

from fedids_flows.datasets.synthetic import generate_flows
from fedids_flows.writing import write_labelled_log


@pytest.fixture(scope="session")
def flows():
    return generate_flows(200, seed=3)


@pytest.fixture(scope="session")
def zeek_log(flows, tmp_path_factory):
    """Return `flows` as the text of a labelled Zeek log: eight header lines, then the rows."""
    path = tmp_path_factory.mktemp("zeek") / "conn.log"
    write_labelled_log(flows, path)
    return path.read_text()


@pytest.fixture
def write_file(tmp_path):
    def write_content(content, name="data.log"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write_content
