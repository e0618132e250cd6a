import pytest

import fedids as api
from fedids_flows.datasets.synthetic import generate_flows


@pytest.fixture(scope="session")
def model():
    return api.train(generate_flows(4000, seed=0), clients=2, rounds=6, smoothing=0).model


@pytest.fixture
def model_file(model, tmp_path):
    model.save(tmp_path / "model.fedids")
    return tmp_path / "model.fedids"
