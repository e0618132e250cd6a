"""The screening of sites, at the start of a run or whenever one joins during it."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from fedids_common.features import Pipeline
from fedids_common.plan import MIN_GUARDED_SITES, Plan, compute_max_site_weight
from fedids_common.statistics.sketch import make_empty_sketch
from fedids_common.tensors import InvalidMessageError, Tensors
from fedids_common.wire.tensors import TensorSchema
from fedids_proto.v1 import federation_pb2 as pb
from fedids_server.aggregation.plain import parse_survey
from fedids_server.checkpoint import Checkpoint
from fedids_server.dispatch import ReplyParser, TaskDispatcher, build_task
from fedids_server.guards.backdoors import find_backdoors
from fedids_server.guards.exclusion import keep_if_minority
from fedids_server.guards.labels import find_mislabelled_sites
from fedids_server.guards.reference_set import ReferenceSet
from fedids_server.status import Exclusion


def make_sketch_query(
    run_id: str, plan: Plan, pipeline: Pipeline
) -> tuple[pb.Task, ReplyParser[Tensors]]:
    schema = TensorSchema({"sketch": make_empty_sketch(pipeline.width)})
    limits = 1.001 * pipeline.limits

    def parse_sketch(_: str, reply: pb.Reply) -> Tensors:
        sketch = schema.parse_groups(reply.groups)["sketch"]
        rows = sketch["rows"].astype(np.float64)
        if rows.min() < 0 or rows.sum() > plan.max_rows or (abs(sketch["centres"]) > limits).any():
            raise InvalidMessageError("implausible", "its sketch is out of range")
        return sketch

    return build_task(run_id, plan, pipeline.groups, sketch=pb.Task.Sketch()), parse_sketch


def screen_sketches(
    sketches: Mapping[str, Tensors], plan: Plan, pipeline: Pipeline, site_count: int
) -> tuple[ReferenceSet, dict[str, Exclusion]]:
    """Return the reference set of `sketches`, and the faulty minority of `site_count` sites."""
    reference = ReferenceSet.from_sketches(sketches, plan.seed)
    if len(reference.sketches) < MIN_GUARDED_SITES:
        return reference, {}
    backdoors = find_backdoors(sketches, reference) if pipeline.takes_any_columns else {}
    faulty = backdoors | find_mislabelled_sites(sketches, reference)
    return reference, keep_if_minority(faulty, site_count)


async def screen_new_sites(dispatcher: TaskDispatcher, state: Checkpoint) -> Checkpoint:
    """Apply the guards to the sites that `state` has not screened, and update the weight limit."""
    progress, plan, fitted = state.progress, state.progress.plan, state.fitted
    available = await dispatcher.wait_for_quorum() if plan.screens_sites else []
    if not (names := [name for name in available if name not in progress.site_rows]):
        return state
    sketches, exclusions = dict[str, Tensors](), progress.exclusions
    if plan.filters_updates:
        task, parse_sketch = make_sketch_query(progress.run, plan, state.pipeline)
        names = list(sketches := await dispatcher.collect(dict.fromkeys(names, task), parse_sketch))
    task = build_task(progress.run, plan, {}, survey=pb.Task.Survey())
    surveys = await dispatcher.collect(dict.fromkeys(names, task), partial(parse_survey, plan))
    if sketches := {name: sketches[name] for name in sketches if name in surveys}:
        # The earlier sites are checked again, since there may have been no majority before.
        sketches |= ReferenceSet.from_groups(fitted).exclude(exclusions).sketches
        site_count = len({*progress.site_rows, *sketches})
        reference, faulty = screen_sketches(sketches, plan, state.pipeline, site_count)
        fitted, exclusions = fitted | reference.to_groups(), exclusions | faulty
    site_rows = progress.site_rows | {n: sum(s.classes.values()) for n, s in surveys.items()}
    row_counts = [site_rows[name] for name in site_rows if name not in exclusions]
    if all(row_counts) and (len(row_counts) >= MIN_GUARDED_SITES):
        plan = plan.with_overrides(most_rows=compute_max_site_weight(row_counts))
    changes = {"plan": plan, "site_rows": site_rows, "exclusions": exclusions}
    return replace(state, progress=progress.model_copy(update=changes), fitted=fitted)
