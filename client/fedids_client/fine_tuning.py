"""The adaptation of a trained model to one site's flows, without a server."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from fedids_base.errors import FedidsError, get_choice
from fedids_client.local_training import build_training_task
from fedids_client.run_context import TaskRequest
from fedids_common.model.file import Model
from fedids_common.model.personalisation import list_tensors, validate_shapes
from fedids_common.plan import MIN_ROWS, get_class_names
from fedids_common.planning.plugin_settings import apply_settings
from fedids_common.training.architecture import Architecture
from fedids_common.training.examples import Examples
from fedids_common.training.optimiser import Optimiser
from fedids_common.training.trainer import get_shared_trainer
from fedids_flows.schema import BENIGN
from fedids_proto.v1 import federation_pb2 as pb

MIN_STEPS, MAX_ROWS = 100, 1_000_000
_OPTIONS = "batch_size optimiser learning_rate momentum weight_decay loss class_weight balance seed"


def fine_tune_model(
    model: Model, flows: pl.DataFrame, epochs: int | None = None, **options: Any
) -> Model:
    """Train `model` for `epochs` on all labelled `flows`, with its settings or else `options`.

    By default it takes the epochs of the model's plan, or as many as give `MIN_STEPS` steps.
    """
    if not model.has_classifier:
        raise FedidsError("The model has no classifier to fine-tune", "train one with attacks.")
    old = model.header.plan
    for name in options.keys() & old.to_flat_dict():  # the others are settings of plug-ins
        get_choice("fine_tune option", name, dict.fromkeys([*_OPTIONS.split(), "network"]))
    plan = apply_settings(old.with_overrides(strategy="fedavg"), options)
    if plan.is_anomaly:
        flows = flows.with_columns(pl.col("label").fill_null(BENIGN)).filter(label=BENIGN)
    if unknown := sorted(set(get_class_names(flows, plan).drop_nulls()) - set(model.classes)):
        cause = f"The flows have the class {unknown[0]}, which the model lacks"
        raise FedidsError(cause, f"keep only the rows of {', '.join(model.classes)}.")
    examples = Examples.from_flows(flows, plan, model.pipeline)
    if len(examples) < MIN_ROWS:
        raise FedidsError(f"fine_tune needs {MIN_ROWS} usable labelled flows, got {len(examples)}.")
    if epochs is None:
        batch_count = math.ceil(len(examples) / plan.local.batch_size)
        epochs = max(plan.local.epochs, math.ceil(MIN_STEPS / batch_count))
    round_plan = plan.with_overrides(epochs=epochs, round_rows=MAX_ROWS, stand_ins=0)
    request = TaskRequest(pb.Task(train=pb.Task.Train(round=1)), round_plan, {})
    architecture = Architecture.from_plan(plan, model.pipeline.width)
    trainer = get_shared_trainer(architecture, Optimiser.from_plan(plan), "cpu")
    task = replace(build_training_task(request, examples, ""), compiled=trainer.is_installed)
    spec = trainer.model_spec
    validate_shapes(model.groups, spec.template_groups)
    weights = trainer.fit(spec.from_groups(model.groups), task).weights
    if not np.isfinite(weights.parameters).all():
        raise FedidsError("Fine-tuning has diverged", "lower learning_rate.")
    # No privacy guarantee covers the new flows.
    return model.with_tensors(list_tensors(spec.to_groups(weights)), fine_tuned=True, epsilon=None)
