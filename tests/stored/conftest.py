import shutil
from pathlib import Path

import polars as pl
import pytest

import fedids
from support.stack import Stack

ROOT = Path(__file__).parent


@pytest.fixture
def stored(request, tmp_path):
    """A stack in a copy of the directory that the test module names as `FIXTURE`."""
    with Stack(shutil.copytree(ROOT / request.module.FIXTURE, tmp_path / "stored")) as stack:
        yield stack


@pytest.fixture
def assert_released_scores(stored):
    """Compare a model's scores with those of the model that the release itself finished."""

    def assert_scores(model_path):
        flows = fedids.load_flows(ROOT / "v1/synthetic.csv")
        scores = fedids.load_model(model_path).predict(flows)["score"]
        expected = pl.read_csv(stored.directory / "finished.csv")["score"]
        assert scores.to_list() == pytest.approx(expected.to_list(), abs=1e-4)

    return assert_scores
