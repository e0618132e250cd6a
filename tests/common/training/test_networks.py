import numpy as np
import pytest

from fedids_common.training.architecture import Architecture
from fedids_common.training.model_spec import ModelSpec
from fedids_common.training.networks import build_network
from support.training_tasks import MLP


@pytest.mark.parametrize(
    ("architecture", "expected"),
    [(MLP, 3106), (Architecture("residual", 11, (128, 64, 32, 16), 4, 0), 92788)],
)
def test_parameter_count_matches_paper_layers(architecture, expected):
    assert ModelSpec(architecture).parameters.size == expected


def test_dropout_drops_configured_fraction():
    masks = MLP.sample_dropout_masks(np.random.default_rng(0), 5000)
    assert (~masks).mean() == pytest.approx(0.3, abs=0.005)


def test_dropout_scale_preserves_mean():
    masks = MLP.sample_dropout_masks(np.random.default_rng(0), 5000)
    assert masks.mean() * build_network(MLP).scale == pytest.approx(1, abs=0.005)
