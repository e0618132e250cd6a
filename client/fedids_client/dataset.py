"""A site's flows for one run: a bounded sample, split into training and validation sets."""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl

from fedids_base.errors import FedidsError
from fedids_base.seeds import create_rng
from fedids_common.plan import MIN_ROWS, Plan
from fedids_flows.sampling import sample_flows
from fedids_flows.schema import BENIGN

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class FlowSource:
    """The readers of a site's flows, which are called again for each run."""

    batches: Callable[[], Iterable[pl.DataFrame]]
    declared_clean: bool = False
    raw_batches: Callable[[], Iterable[pl.DataFrame]] | None = None  # without pseudo-labels
    conversations: Callable[[], pl.DataFrame] | None = None  # in the form of EXAMPLE_SCHEMA


@dataclass(frozen=True)
class LocalDataset:
    training: pl.DataFrame
    validation: pl.DataFrame

    @classmethod
    def sample(cls, flow_source: FlowSource, plan: Plan, site_name: str) -> Self:
        """Draw the seeded, fixed-size sample. It is not differentially private."""
        labelled = (batch.drop_nulls("label") for batch in flow_source.batches())
        flows = sample_flows(labelled, plan.max_rows, plan.seed)
        if (validation_size := int(len(flows) * plan.holdout)) < MIN_ROWS:
            return cls(flows, flows.clear())
        order = create_rng(plan.seed, "holdout", site_name).random(len(flows)).argsort()
        is_validation = np.zeros(len(flows), bool)
        is_validation[order[:validation_size]] = True
        training = flows.filter(~is_validation)
        if plan.is_anomaly:  # the validation set keeps its attacks, to measure the recall
            training = training.filter(label=BENIGN)
        return cls(training, flows.filter(is_validation))


@contextmanager
def redact_read_errors() -> Iterator[None]:
    """Log a read error, which may quote a flow, and raise a generic one for the server."""
    try:
        yield
    except (FedidsError, OSError) as error:
        log.error("%s", error)
        raise FedidsError("The site cannot read its data; its log says why.") from error
