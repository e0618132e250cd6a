"""Model files of each format version, trained on synthetic traffic."""

from pathlib import Path

import polars as pl
import pytest

import fedids

MODELS = sorted(Path(__file__).parent.glob("v*/*.fedids"))


@pytest.mark.parametrize("path", MODELS, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_stored_model_reproduces_released_scores(path):
    scores = fedids.load_model(path).predict(fedids.load_flows(path.with_name("synthetic.csv")))
    expected = pl.read_csv(path.with_name("scores.csv"))[path.stem]
    assert scores["score"].to_list() == pytest.approx(expected.to_list(), abs=1e-4)
