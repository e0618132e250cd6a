import pytest

from support.studies import write_log, write_numeric_table


@pytest.fixture(scope="session")
def capture_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("captures")
    write_log(directory, "north", 400, seed=0)
    write_log(directory, "south", 300, seed=1)
    return directory


@pytest.fixture(scope="session")
def log_path(capture_directory):
    return capture_directory / "north.csv"


@pytest.fixture(scope="session")
def table_path(tmp_path_factory):
    return write_numeric_table(tmp_path_factory.mktemp("table"))
