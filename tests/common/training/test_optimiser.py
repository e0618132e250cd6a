import numpy as np
import pytest
import torch

from fedids_base.errors import FedidsError
from fedids_common.training.optimiser import Optimiser
from fedids_common.training.trainer import Trainer
from fedids_common.training.training_task import StepState
from support.training_tasks import MLP, fit_from_initial_weights, make_training_task

ADABOB = Optimiser("AdaBoB", 0)


def test_adabob_matches_two_precomputed_steps():
    """The three parameters' rates are unclipped, at the lower bound and at the upper bound.

    step  m                   s of the first  unclipped  lower       upper
    1     0.1, 100, 1e-6      0.00081         0.0111111  9.99001e-5  100.1
    2     -0.01, 190, 1.9e-6  0.00178929      0.0055630  1.99601e-4  50.1
    """
    state = StepState(*(torch.zeros(size, dtype=torch.float64) for size in (3, 0, 3, 3, (), ())))
    for gradient, expected in (
        ([1, 1000, 1e-5], [-0.00111111, -0.00999001, -1.001e-4]),
        ([-1, 1000, 1e-5], [-0.00105548, -0.0479142, -1.9529e-4]),
    ):
        state.steps.add_(1)
        ADABOB.update(state, torch.tensor(gradient).double(), torch.tensor(0.001))
        assert state.parameters.tolist() == pytest.approx(expected, rel=1e-5)


def test_adabob_trains_network():
    ADABOB.validate(keep_state=True)
    trainer, task = Trainer(MLP, ADABOB), make_training_task(600, epochs=5)
    weights = fit_from_initial_weights(trainer, task).weights
    assert np.mean(trainer.model_spec.compute_logits(weights, task.x).argmax(1) == task.y) > 0.9


def test_unknown_optimiser_error_lists_choices():
    with pytest.raises(FedidsError, match=r"no optimiser .*'optimizer'.*adamw"):
        Optimiser("Optimizer", 0).validate(keep_state=False)


def test_torch_optimiser_cannot_keep_state():
    with pytest.raises(FedidsError, match="keep_optimiser do not support AdamW"):
        Optimiser("AdamW", 0).validate(keep_state=True)
