"""Task results as integer vectors that can be summed under masks. Reals use 64-bit fixed point."""

from collections import Counter
from collections.abc import Iterable

import numpy as np

from fedids_base.errors import FedidsError
from fedids_common.masking import iblt
from fedids_common.plan import Plan
from fedids_common.strategies import STRATEGIES
from fedids_common.strategies.base import Global
from fedids_common.tensors import Array, TensorGroups, Tensors
from fedids_common.updates.update import Update
from fedids_common.wire.tensors import deserialize_groups
from fedids_proto.v1 import federation_pb2 as pb

MASKED_TASK_TYPES = "survey", "summarise", "profile", "train", "evaluate", "compare"
_SCALE = 2**18
_MAX_MAGNITUDE = 2**33  # so that the sum over 4,096 sites cannot overflow
_CLASS, _COLUMN, _CLEAN = "class ", "column ", "clean"
_CONVERSATIONS = "conversations"


def encode_fixed_point(arrays: Iterable[Array | float]) -> Array:
    values = np.concatenate([np.ravel(array) for array in arrays], dtype=np.float64)
    if not (np.abs(values) < _MAX_MAGNITUDE).all():
        raise FedidsError(f"A masked sum needs finite values of magnitude below {_MAX_MAGNITUDE}.")
    return np.asarray(np.rint(values * _SCALE), np.int64)


def decode_fixed_point(total: Array, templates: Iterable[Array | float]) -> list[Array]:
    """Split `total` into real arrays with the shapes of `templates`."""
    templates = list(templates)
    parts = np.split(total / _SCALE, np.cumsum([np.size(t) for t in templates])[:-1])
    return [part.reshape(np.shape(t)) for part, t in zip(parts, templates, strict=True)]


def encode_reply(task: pb.Task, plan: Plan, reply: pb.Reply) -> Array:
    if task.HasField("survey"):
        return encode_survey(reply.survey)
    if any(group.name == "growing" for group in task.groups):
        raise ValueError("a tree's sums can single out a site's rows")
    groups = deserialize_groups(reply.groups)
    if not task.HasField("train"):
        return encode_groups(reply.rows, groups)
    task_groups = deserialize_groups(task.groups)
    model = Global(_flatten_tensors(task_groups["parameters"]), task_groups["strategy"])
    parameters, buffers = (_flatten_tensors(groups[name]) for name in ("parameters", "buffers"))
    update = Update(parameters, reply.rows, groups["strategy"], buffers)
    summands = compute_update_summands(plan, model, update, reply.loss)
    return encode_groups(plan.get_update_weight(reply.rows), summands)


def encode_groups(row_count: int, groups: TensorGroups) -> Array:
    return encode_fixed_point([row_count, *(groups[g][name] for g, name in _sort_keys(groups))])


def decode_groups(total: Array, template: TensorGroups) -> tuple[float, TensorGroups]:
    """Return the summed row count, and the summed tensors with the layout of `template`."""
    keys = _sort_keys(template)
    row_count, *arrays = decode_fixed_point(total, [0, *(template[g][name] for g, name in keys)])
    sums = dict(zip(keys, arrays, strict=True))
    return float(row_count), {g: {name: sums[g, name] for name in template[g]} for g in template}


def compute_update_summands(plan: Plan, model: Global, update: Update, loss: float) -> TensorGroups:
    values = {"parameters": update.parameters, "buffers": update.buffers, "loss": np.array(loss)}
    weight = plan.get_update_weight(update.rows)
    return {
        "weighted": {name: weight * value.astype(float) for name, value in values.items()},
        "strategy": STRATEGIES[plan.aggregation.strategy].summands(plan, model, update),
    }


def encode_survey(survey: pb.Survey) -> Array:
    counts = Counter({_CLASS + name: rows for name, rows in survey.classes.items()})
    counts.update(_COLUMN + name for name in survey.table_columns)
    counts[_CLEAN] = int(survey.declared_clean)
    counts[_CONVERSATIONS] = int(survey.has_conversations)
    return iblt.encode_counts(counts)


def decode_survey(total: Array, site_count: int) -> pb.Survey:
    """Return the pooled survey, with the columns that most sites have."""
    counts = iblt.decode_counts(total)

    def select_counts(prefix: str) -> dict[str, int]:
        return {key.removeprefix(prefix): n for key, n in counts.items() if key.startswith(prefix)}

    columns = [name for name, count in select_counts(_COLUMN).items() if count > site_count / 2]
    classes, is_clean = select_counts(_CLASS), _CLEAN in counts
    return pb.Survey(
        classes=classes,
        table_columns=columns,
        declared_clean=is_clean,
        has_conversations=_CONVERSATIONS in counts,
    )


def _sort_keys(groups: TensorGroups) -> list[tuple[str, str]]:
    return sorted((group, name) for group in groups for name in groups[group])


def _flatten_tensors(tensors: Tensors) -> Array:
    return np.concatenate([np.empty(0, np.float32), *(t.ravel() for t in tensors.values())])
