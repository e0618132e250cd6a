import os
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import settings

from support.monitoring import hosts  # noqa: F401
from support.stack import Stack

settings.register_profile("quick", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def real_data():
    """The directory of third-party traffic, which the repository does not ship."""
    directory = Path(os.environ.get("FEDIDS_TEST_DATA", Path(__file__).parents[2] / "shared/data"))
    if not directory.is_dir():
        pytest.skip(f"no real traffic in {directory}; set FEDIDS_TEST_DATA")
    return directory


@pytest.fixture
def fedids(tmp_path):
    """Run the command line in a temporary directory, as a user would."""

    def run_command(*arguments, ok=True, **options):
        command = [sys.executable, "-m", "fedids", *map(str, arguments)]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, **options)
        assert (result.returncode == 0) == ok, result.stderr
        assert "Traceback" not in result.stderr, result.stderr
        return result

    return run_command


@pytest.fixture
def stack(tmp_path):
    """A server and its clients as real processes, which end with the test."""
    with Stack(tmp_path) as stack:
        yield stack


@pytest.fixture
def write_list(tmp_path):
    def write(text):
        (tmp_path / "list").write_text(text)
        return [tmp_path / "list"]

    return write
