"""A site's handlers for the run that trains the conversation model."""

import math
from functools import cached_property

import numpy as np
import polars as pl
from polars import col

from fedids_base.seeds import create_rng
from fedids_client.dataset import LocalDataset, redact_read_errors
from fedids_client.run_context import RunContext, TaskRequest
from fedids_client.task_handlers import TaskHandlers
from fedids_common.conversations.generator import build_training_rows, generate_conversations
from fedids_common.features import Pipeline
from fedids_common.features.conversation import EXAMPLE_SCHEMA, HIDDEN_NAMES
from fedids_common.tensors import Array, compute_softmax

ROWS_PER_CONVERSATION, MIN_ROWS, MAX_ROWS = 512, 4096, 8192
VALIDATION_CALLBACKS = 100
MAX_VALIDATION_HOURS = 250_000  # which the plan's row limits allow


class ConversationTaskHandlers(TaskHandlers):
    """The usual handlers on a table of conversations. A site with none has only generated rows."""

    def __init__(self, context: RunContext) -> None:
        super().__init__(context)
        context.custom_sampler = self._sample_dataset

    def score_validation_set(self, request: TaskRequest) -> tuple[Array, Array]:
        """Return generated callbacks, and a benign row for each held-out device-hour.

        Those rows hold the conversations' highest scores and then zeros, so their false-positive
        rate is the number of false alerts per device-hour.
        """
        _, plan, groups = request
        spec, pipeline = (
            self.context.get_trainer(request).model_spec,
            Pipeline.from_plan(plan, groups),
        )

        def score_rows(rows: pl.DataFrame) -> Array:
            rows = rows.with_columns(**HIDDEN_NAMES) if groups["mode"]["hides_names"][0] else rows
            logits = spec.compute_logits(spec.from_groups(groups), pipeline.transform(rows))
            return np.asarray(compute_softmax(logits)[:, 1], float)

        healthy = self._examples.filter("is_held_out")
        highest = healthy.with_columns(score=score_rows(healthy)).group_by("conversation").max()
        hours = math.ceil(float(self._examples["device_hours"].sum()) * plan.holdout)
        benign = np.zeros(min(hours, MAX_VALIDATION_HOURS))
        benign[: len(highest)] = highest["score"].sort(descending=True).head(len(benign))
        rng = create_rng(plan.seed, "callbacks", self.context.site_name)
        attacks = score_rows(generate_conversations(VALIDATION_CALLBACKS, True, rng))
        scores = np.append(benign, attacks)
        return np.repeat([0, 1], [len(benign), len(attacks)]), np.stack([1 - scores, scores], 1)

    @cached_property
    def _examples(self) -> pl.DataFrame:
        """The site's examples, with whole healthy conversations held out."""
        plan, read = self.context.plan, self.context.flow_source.conversations
        with redact_read_errors():
            examples = read() if read else pl.DataFrame(schema=EXAMPLE_SCHEMA)
        rng = create_rng(plan.seed, "holdout", self.context.site_name)
        uniforms = rng.random(len(examples))[examples["conversation"].rank("min").to_numpy() - 1]
        return examples.with_columns(
            is_held_out=~col("is_infected") & pl.Series(uniforms < plan.holdout)
        )

    def _sample_dataset(self) -> LocalDataset:
        examples = self._examples.filter(~col("is_held_out"))
        row_count = ROWS_PER_CONVERSATION * examples["conversation"].n_unique()
        rng = create_rng(self.context.plan.seed, "conversations", self.context.site_name)
        rows = build_training_rows(examples, min(max(row_count, MIN_ROWS), MAX_ROWS), rng)
        return LocalDataset(rows, rows.clear())
