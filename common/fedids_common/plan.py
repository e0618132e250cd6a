"""The plan of a run: every setting that determines its result, which the server sends to sites."""

import math
from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

import polars as pl
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    StringConstraints,
    ValidationError,
    model_validator,
)

from fedids_base.errors import FedidsError
from fedids_flows.labels import map_labels_to_classes

MIN_ROWS = 5  # statistics of fewer rows would disclose the rows
PRIOR_ROWS = 20  # pseudo-counts with which `balance` smooths a site's class distribution
MIN_GUARDED_SITES = 3  # so that two can outvote one
CONVERSATION_PRESET = "conversation"  # marks the derived plan of the conversation model
CONVERSATION_ROUNDS = 10  # for each site on average, after which that model stops improving
MAX_CLASSES = 64
MAX_COLUMNS = 256

Name = Annotated[str, StringConstraints(min_length=1, max_length=100)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Rate = Annotated[float, Field(gt=0, le=100)]
RowCount = Annotated[int, Field(ge=MIN_ROWS, le=1_000_000)]
Width = Annotated[int, Field(ge=1, le=1024)]
Weight = Annotated[float, Field(ge=0, le=1e6)]
ClassWeights = Annotated[dict[Name, Weight], Field(max_length=MAX_CLASSES)]


def count_epoch_rows(network: str, row_count: int, batch_size: int) -> int:
    """Count the rows that an epoch uses, dropping a last batch that is too small.

    BatchNorm fails on one row, and on two or three its gradients make training diverge.
    """
    remainder = row_count % batch_size
    min_batch_size = min(2 if network == "mlp-layernorm" else 8, batch_size, row_count)
    return row_count - remainder if remainder < min_batch_size else row_count


def compute_max_site_weight(row_counts: Sequence[int]) -> int:
    if len(row_counts) < MIN_GUARDED_SITES:
        return sum(row_counts)
    return _compute_weight_limit(sum(row_counts) - max(row_counts))


def _compute_weight_limit(other_row_count: int) -> int:
    """Limit a site to two thirds of the other sites' rows, which is 40% of the total."""
    return max(MIN_ROWS, 2 * other_row_count // 3)


class Settings(BaseModel):
    """Immutable, range-checked settings with one-sentence validation errors."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    def to_flat_dict(self, **dump_options: Any) -> dict[str, Any]:
        """Map each setting's user-facing name to its value. `dump_options` go to `model_dump`."""
        flat: dict[str, Any] = {}
        for name, value in self.model_dump(**dump_options).items():
            flat |= value if name in _SECTIONS else {name: value}
        return flat

    def with_overrides(self, **overrides: Any) -> Self:
        """Return a validated copy with the `overrides` that are not None."""
        values = self.to_flat_dict(warnings=False)
        overrides = {name: value for name, value in overrides.items() if value is not None}
        if unknown := [name for name in overrides if name not in values]:
            raise FedidsError(f"There is no setting {unknown[0]}; choose from {', '.join(values)}.")
        try:
            return self.model_validate(values | overrides)
        except ValidationError as error:
            detail = error.errors()[0]
            name = next(part for part in detail["loc"] if part in values)
            match detail["loc"]:
                case (_, int(), str(field), *_):  # an item of a list, such as an attack
                    name = f"{field} in {name}"
            rule = detail["msg"][0].lower() + detail["msg"][1:]
            if detail["type"] == "tuple_type":
                rule = "write it as a list, as in [64,32]"
            if (name, detail["type"]) == ("class_weight", "dict_type"):
                rule = "write balanced, or a weight for each class, as in {malicious=5}"
            raise FedidsError(f"{detail['input']!r} is not a valid {name}: {rule}.") from None


class LocalTraining(Settings):
    epochs: Annotated[int, Field(ge=1, le=100)] = 5
    batch_size: Annotated[int, Field(ge=2, le=8192)] = 64
    optimiser: Name = "Adam"
    learning_rate: Rate = 0.001
    decay: Annotated[float, Field(ge=0, le=1)] = 0
    momentum: Fraction = 0
    weight_decay: Annotated[float, Field(ge=0, le=100)] = 0
    loss: Name = "cross-entropy"
    class_weight: ClassWeights | Literal["balanced"] | None = None
    keep_optimiser: bool = False
    balance: bool = False
    stand_ins: Annotated[float, Field(ge=0, le=1)] = 0  # for binned tables only
    compression: Literal["none", "8-bit", "top-k"] = "none"
    top_share: Annotated[float, Field(gt=0, le=1)] = 0.1  # the fraction that top-k sends


class Privacy(Settings):
    epsilon: Annotated[float, Field(ge=0.1, le=100)] | None = None
    delta: Annotated[float, Field(ge=1e-10, le=1e-5)] = 1e-5
    secure: bool = False  # secure aggregation: the server receives only masked sums


class Aggregation(Settings):
    strategy: Name = "fedavg"
    server_rate: Rate | None = None
    server_momentum: Fraction = 0.9
    proximal: Annotated[float, Field(ge=0, le=100)] = 0.01
    hostile: Annotated[float, Field(ge=0, lt=0.5)] = 0.2
    smoothing: Fraction = 0
    update_limit: Annotated[float, Field(gt=0)] = 1000
    # The number of updates that ends an asynchronous round. None makes rounds synchronous.
    buffer_size: Annotated[int, Field(ge=1, le=100_000)] | None = None
    guards: bool = False  # limit each site's weight, and filter its replies


class DatasetMetadata(Settings):
    """Properties of the data, which come from the sites' surveys and not from the user."""

    classes: Annotated[tuple[Name, ...], Field(max_length=MAX_CLASSES)] = ()
    prior: Annotated[
        tuple[Annotated[float, Field(gt=0, le=1)], ...], Field(max_length=MAX_CLASSES)
    ] = ()
    columns: Annotated[tuple[Name, ...], Field(max_length=MAX_COLUMNS)] = ()
    any_columns: bool = False  # behaviour features tolerate missing columns; False in format 1
    rounds_features: bool = False  # so that no message reveals a flow's exact amounts
    declared_clean: bool = False  # by --clean, at a site or when the data was partitioned
    classifier: bool = True  # False if all traffic is clean, which trains only a novelty model
    has_conversations: bool = False  # whether a site has examples for the conversation model
    most_rows: Annotated[int, Field(ge=MIN_ROWS)] | None = None  # an update's maximum weight
    # The sum of n_k. A secure run knows only that, and each site derives its weight limit from it.
    all_rows: Annotated[int, Field(ge=0)] | None = None


_SECTIONS: dict[str, type[Settings]] = {
    "local": LocalTraining,
    "privacy": Privacy,
    "aggregation": Aggregation,
    "found": DatasetMetadata,
}


class Plan(Settings):
    """The settings that docs/training.md explains. Their bounds protect a site from its server.

    Stored plans lack the fields that were added later, so each default must disable its feature.
    """

    preset: Name = "custom"
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 42

    # Task and model
    task: Literal["binary", "four-class", "family", "anomaly"] = "binary"
    grouping: Annotated[dict[Name, tuple[Name, ...]], Field(max_length=MAX_CLASSES - 1)] = {}
    features: Name = "behaviour"
    table_features: Name = "numeric"  # replaces `features` if the data is not a flow log
    extra: Annotated[tuple[Name, ...], Field(max_length=MAX_COLUMNS)] = ()  # columns, as features
    network: Name = "mlp"
    hidden: Annotated[tuple[Width, ...], Field(min_length=1, max_length=4)] = (64, 32)
    dropout: Fraction = 0
    initial_model: Name | None = None  # a key of planning.initial_model.INITIAL_MODELS
    local_parameters: Annotated[tuple[Name, ...], Field(max_length=32)] = ()  # name patterns
    novelty: bool = False
    alert_fpr: Annotated[float, Field(gt=0, lt=1)] = 0.01
    # The conversation model's target of false alerts per device-day. 0 trains no such model.
    conversation_alert_rate: Annotated[float, Field(ge=0, le=10)] = 0

    # Site
    max_rows: RowCount = 1_000_000
    round_rows: RowCount = 1_000_000
    holdout: Annotated[float, Field(ge=0, le=0.5)] = 0
    local: LocalTraining = LocalTraining()
    privacy: Privacy = Privacy()

    # Server
    rounds: Annotated[int, Field(ge=1, le=1_000_000)] = 50
    fraction: Annotated[float, Field(gt=0, le=1)] = 1
    aggregation: Aggregation = Aggregation()

    own: Annotated[dict[Name, bool | int | float | Name], Field(max_length=64)] = {}  # for plug-ins
    found: DatasetMetadata = DatasetMetadata()

    @model_validator(mode="before")
    @classmethod
    def _nest_sections(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        nested = dict(values)
        for name, section in _SECTIONS.items():
            if name not in values:
                nested[name] = {k: nested.pop(k) for k in section.model_fields if k in values}
        return nested

    @property
    def is_anomaly(self) -> bool:
        return self.task == "anomaly"

    @property
    def trains_conversations(self) -> bool:
        return self.found.has_conversations and self.conversation_alert_rate > 0

    @property
    def conversation_rounds(self) -> int:
        return min(self.rounds, math.ceil(CONVERSATION_ROUNDS / self.fraction))

    @property
    def rounds_to_train(self) -> int:
        if self.found.classifier:
            return self.rounds
        return self.conversation_rounds if self.trains_conversations else 0

    @property
    def filters_updates(self) -> bool:
        """Whether the server inspects individual replies, which it needs whole and exact."""
        is_hidden = self.privacy.epsilon or self.privacy.secure or self.local_parameters
        return self.aggregation.guards and not is_hidden

    @property
    def is_personalised(self) -> bool:
        """Whether each site has a flow classifier of its own."""
        is_ditto = self.aggregation.strategy == "ditto" and self.preset != CONVERSATION_PRESET
        return is_ditto or bool(self.local_parameters)

    @property
    def screens_sites(self) -> bool:
        """Whether the server uses a site's updates only after it has seen that site's survey."""
        return self.aggregation.guards and not self.privacy.secure

    @property
    def compresses(self) -> bool:
        return self.local.compression != "none"

    def get_sample_size(self, site_count: int) -> int:
        """Return the number of sites that a round samples, of `site_count` available ones."""
        return max(1, round(self.fraction * site_count))

    def get_update_weight(self, row_count: int) -> int:
        """Return the aggregation weight of a site that holds `row_count` training rows."""
        row_count = min(row_count, self.found.most_rows or row_count)
        if total := self.found.all_rows:
            other_row_count = total - row_count if total > row_count else total
            return min(row_count, _compute_weight_limit(other_row_count))
        return row_count

    def get_decay_factor(self, round_number: int) -> float:
        """Return the factor that scales `learning_rate` and `update_limit` in `round_number`."""
        return 1 - self.local.decay * (round_number - 1) / self.rounds

    def get_learning_rate(self, round_number: int) -> float:
        return self.local.learning_rate * self.get_decay_factor(round_number)


def migrate_v1_plan(plan: dict[str, Any]) -> dict[str, Any]:
    """Convert the flat `plan` of a version 1 file, in which 0 rounds meant no classifier."""
    return plan | {"rounds": 1, "classifier": False} if plan["rounds"] == 0 else plan


def get_class_names(flows: pl.DataFrame, plan: Plan) -> pl.Series:
    task = "binary" if plan.is_anomaly else plan.task
    return map_labels_to_classes(flows, task, plan.grouping or None)
