import pickle
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

import fedids
from fedids_common import plugins
from fedids_common.losses import Loss, compute_focal_losses
from fedids_common.training.architecture import Architecture
from fedids_common.training.networks import build_network
from fedids_common.training.optimiser import Optimiser
from fedids_common.training.trainer import Trainer
from support.training_tasks import SGD, make_training_task

CLASSIFIER = Architecture("mlp-layernorm", 11, (16, 8), 2, 0)
RNG = np.random.default_rng(0)
LABELS = (RNG.random(600) < 0.1).astype(int)
TABLE = RNG.normal(size=(600, 3)) + LABELS[:, None], LABELS
train = partial(fedids.train, TABLE, preset="fedavg", clients=3, rounds=3, engine="plain")


def compute_reference_focal(logits, targets, *, gamma=2.0):
    probabilities = logits.softmax(1)[range(len(targets)), targets]
    return (-((1 - probabilities) ** gamma) * probabilities.log()).mean()


def compute_weighted_loss(logits, x, y):
    return cross_entropy(logits, y, torch.tensor([0.5, 3]), reduction="sum") / len(y)


@pytest.mark.parametrize(
    ("architecture", "optimiser", "compute_loss"),
    [
        (
            CLASSIFIER,
            replace(SGD, loss=Loss("focal", (("gamma", 0.5),))),
            lambda logits, x, y: compute_reference_focal(logits, y, gamma=0.5),
        ),
        (CLASSIFIER, replace(SGD, loss=Loss(class_weights=(0.5, 3))), compute_weighted_loss),
        (CLASSIFIER, replace(SGD, weight_decay=0.3), lambda logits, x, y: cross_entropy(logits, y)),
        (
            CLASSIFIER,
            Optimiser("AdamW", 0, weight_decay=0.3),
            lambda logits, x, y: cross_entropy(logits, y),
        ),
        (
            replace(CLASSIFIER, is_autoencoder=True),
            replace(SGD, loss=Loss("mse")),
            lambda reconstruction, x, y: nn.functional.mse_loss(reconstruction, x),
        ),
    ],
)
def test_objective_matches_standard_torch_loop(architecture, optimiser, compute_loss):
    trainer, task = Trainer(architecture, optimiser), make_training_task(60, epochs=4)
    initial, network = trainer.model_spec.get_initial_weights(), build_network(architecture)
    torch.nn.utils.vector_to_parameters(torch.tensor(initial.parameters), network.parameters())
    options = {"momentum": 0.9} if optimiser.name == "SGD" else {}
    reference = getattr(torch.optim, optimiser.name)(
        network.parameters(), 0.01, weight_decay=optimiser.weight_decay, **options
    )
    x, y = torch.tensor(task.x), torch.tensor(task.y)
    for _ in range(task.epochs):
        reference.zero_grad()
        compute_loss(network(x), x, y).backward()
        reference.step()
    expected = torch.nn.utils.parameters_to_vector(network.parameters()).detach()
    np.testing.assert_allclose(trainer.fit(initial, task).weights.parameters, expected, atol=2e-5)


def test_focal_gradient_is_finite_for_a_certain_prediction():
    logits = torch.tensor([[90.0, -90.0]], requires_grad=True)
    compute_focal_losses(logits, torch.tensor([0]), gamma=0.5).backward()
    assert logits.grad.isfinite().all()


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"loss": "focal", "gamma": 1}, {"loss": compute_reference_focal, "gamma": 1}),
        ({}, {"loss": nn.CrossEntropyLoss()}),
        (
            {"class_weight": {1: 4}},
            {"class_weight": {"Malicious": 4}, "loss": nn.CrossEntropyLoss(reduction="none")},
        ),
    ],
)
def test_equivalent_objectives_train_the_same_model(first, second):
    actual, expected = (train(**options).predict(TABLE[0])["score"] for options in (first, second))
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_model_needs_its_loss_object_only_to_fine_tune(monkeypatch):
    detector = train(loss=compute_reference_focal, rounds=1)
    monkeypatch.setattr(plugins, "_registered", {})
    restored = pickle.loads(pickle.dumps(detector))
    assert restored.predict(TABLE[0]).equals(detector.predict(TABLE[0]))
    with pytest.raises(fedids.FedidsError, match=r"compute_reference_focal .* again as loss="):
        restored.fine_tune(TABLE)
    tuned = restored.fine_tune(TABLE, epochs=1, loss=compute_reference_focal)
    assert not tuned.predict(TABLE[0]).equals(detector.predict(TABLE[0]))


def test_balanced_class_weight_raises_recall_of_the_rare_class():
    unweighted, balanced = (train(class_weight=w).evaluate(TABLE) for w in (None, "balanced"))
    assert balanced["recall"] > unweighted["recall"] + 0.2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss": "hinge"}, "no loss called 'hinge'; choose from cross-entropy, focal"),
        (
            {"loss": nn.BCEWithLogitsLoss()},
            r"BCEWithLogitsLoss failed on outputs of shape \(5, 2\)",
        ),
        ({"loss": nn.CrossEntropyLoss(), "class_weight": "balanced"}, "reduction='none'"),
        ({"loss": nn.CrossEntropyLoss(), "epsilon": 5}, "--epsilon needs loss to be"),
        ({"class_weight": {"mirai": 2}}, "'mirai', which the training data lacks"),
        ({"class_weight": "equal"}, "not a valid class_weight: write balanced"),
        ({"class_weight": {1: -2}}, "-2 is not a valid class_weight"),
    ],
)
def test_invalid_objective_is_refused(options, message):
    with pytest.raises(fedids.FedidsError, match=message):
        train(**options)
