"""The start of a run, which completes the plan and fits the features from statistics alone."""

import logging
from copy import deepcopy
from secrets import token_hex
from typing import Any

from fedids_base.errors import FedidsError
from fedids_common.features import Pipeline
from fedids_common.features.trees import TREE_QUERY_COUNT, BoostedTrees
from fedids_common.model.personalisation import list_tensors, validate_patterns, validate_shapes
from fedids_common.plan import Plan
from fedids_common.planning.initial_model import INITIAL_MODELS
from fedids_common.statistics.base import Statistic
from fedids_common.statistics.moments import Moments
from fedids_common.strategies import STRATEGIES
from fedids_common.strategies.base import Global
from fedids_common.strategies.custom import validate_strategy
from fedids_common.tensors import TensorGroups, Tensors
from fedids_common.training import oversampling
from fedids_common.training.architecture import Architecture
from fedids_common.training.model_spec import ModelSpec
from fedids_proto.v1 import federation_pb2 as pb
from fedids_server.aggregation.base import Aggregator
from fedids_server.checkpoint import Checkpoint, RunProgress
from fedids_server.dispatch import build_task
from fedids_server.guards.exclusion import keep_if_minority, notify_excluded
from fedids_server.run.screening import make_sketch_query, screen_sketches
from fedids_server.status import Exclusion

log = logging.getLogger(__name__)


async def initialize_run(aggregator: Aggregator, requested: Plan) -> Checkpoint:
    """Return the state before round 1, starting again whenever a guard excludes a site."""
    run_id, exclusions = aggregator.get_run_id(requested), dict[str, Exclusion]()
    initial_groups = INITIAL_MODELS[name].groups if (name := requested.initial_model) else {}
    while True:
        included = aggregator.exclude(exclusions)
        survey_task = build_task(run_id, requested, {}, survey=pb.Task.Survey())
        plan = await included.aggregate_surveys(survey_task, requested)
        fitted = await _fit_statistics(included, run_id, plan, initial_groups)
        pipeline, dispatcher = Pipeline.from_plan(plan, fitted), included.dispatcher
        sites = dispatcher.drop_declining(dispatcher.transport.list_available())
        faulty, site_rows = keep_if_minority(included.outliers, len(sites)), included.site_rows
        if plan.filters_updates and plan.found.classifier and not faulty:
            sketches = await dispatcher.poll(*make_sketch_query(run_id, plan, pipeline))
            reference, faulty = screen_sketches(sketches, plan, pipeline, len(sites))
            fitted = fitted | reference.to_groups()
            site_rows = {name: site_rows[name] for name in site_rows if name in sketches}
        if not faulty:
            break
        exclusions |= faulty
        run_id = token_hex(8)  # a site caches its scaled flows by run id
        await notify_excluded(aggregator.dispatcher, faulty)

    spec = ModelSpec(Architecture.from_plan(plan, pipeline.width), plan.seed)
    if initial_groups:
        validate_shapes(initial_groups, spec.template_groups)
    weights = spec.from_groups(initial_groups or spec.template_groups)
    validate_patterns(list_tensors(spec.template_groups), plan.local_parameters)
    strategy = STRATEGIES[plan.aggregation.strategy]
    model = Global(weights.parameters, strategy.create_zero_exchanges(len(weights.parameters)))
    if plan.aggregation.strategy not in STRATEGIES.built_in:
        validate_strategy(strategy, plan, deepcopy(model))
    progress = RunProgress(
        run=run_id,
        requested=requested,
        plan=plan,
        available_sites=sites,
        site_rows=site_rows,
        exclusions=exclusions,
    )
    return Checkpoint(progress, fitted, model, weights.buffers, weights)


async def _fit_statistics(
    aggregator: Aggregator, run_id: str, plan: Plan, initial_groups: TensorGroups
) -> TensorGroups:
    """Fit the stages that `initial_groups` lacks, the oversampling model and the novelty model."""
    pipeline, class_count = Pipeline.from_plan(plan, initial_groups), len(plan.found.classes)

    async def fit_statistic(statistic: Statistic, **body: Any) -> Tensors | None:
        trees = {"growing": statistic.state} if isinstance(statistic, BoostedTrees) else {}
        task = build_task(run_id, plan, pipeline.groups | trees, **body)
        return await aggregator.aggregate_statistic(task, plan, pipeline, statistic)

    async def fit_class_profile(index: int) -> Tensors | None:
        return await fit_statistic(Moments(), profile=pb.Task.Profile(class_index=index))

    for stage in pipeline.stages[len(pipeline.fitted) :]:
        state: Tensors = {}
        if isinstance(stage, BoostedTrees):
            log.info("Growing trees, with %d queries to every site.", TREE_QUERY_COUNT)
            for _ in range(TREE_QUERY_COUNT):
                trees = BoostedTrees.from_state(state, pipeline.limits, class_count)
                state = await fit_statistic(trees, summarise=pb.Task.Summarise()) or {}
        else:
            state = await fit_statistic(stage, summarise=pb.Task.Summarise()) or {}
        pipeline = pipeline.with_fitted(state)

    log.info("Features: %s.", pipeline.description)
    fitted = pipeline.groups
    if plan.local.stand_ins:
        profiles = [await fit_class_profile(index) for index in range(class_count)]
        fitted["stand_ins"] = oversampling.fit_class_copulas(profiles, pipeline.fitted[-1])
    if plan.novelty:
        if benign_profile := await fit_class_profile(0):
            fitted["novelty"] = benign_profile
        elif not plan.found.classifier:
            raise FedidsError("No site has enough clean flows to learn from; add more traffic.")
    return fitted
