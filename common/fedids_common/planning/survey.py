"""A site's survey of its classes and columns, and the resolution of the plan from all surveys."""

from collections import Counter
from collections.abc import Sequence

import polars as pl

from fedids_base.errors import FedidsError
from fedids_common.features.pipeline import TABLE_EXTRACTORS, parse_features
from fedids_common.losses import resolve_class_weights
from fedids_common.plan import (
    MAX_CLASSES,
    MAX_COLUMNS,
    MIN_GUARDED_SITES,
    Plan,
    compute_max_site_weight,
    get_class_names,
)
from fedids_flows.labels import DEFAULT_GROUPING
from fedids_flows.schema import BENIGN, MALICIOUS, get_numeric_columns, is_flow_log
from fedids_proto.v1 import federation_pb2 as pb

_ROUNDED_FEATURES = "behaviour", "basic", "binned"  # the others follow published definitions


def list_possible_classes(plan: Plan) -> list[str]:
    """List the classes of a binary or four-class `plan`. The family task's depend on the data."""
    is_binary = plan.task in ("binary", "anomaly")
    attacks = [MALICIOUS] if is_binary else plan.grouping or DEFAULT_GROUPING
    return [BENIGN, *attacks]


def build_survey(flows: pl.DataFrame, plan: Plan) -> pb.Survey:
    counts = dict(get_class_names(flows, plan).drop_nulls().value_counts().iter_rows())
    needs_table = parse_features(plan.features)[1] in TABLE_EXTRACTORS
    columns = get_numeric_columns(flows) if needs_table or not is_flow_log(flows.columns) else []
    return pb.Survey(classes=counts, table_columns=columns)


def is_plausible_survey(survey: pb.Survey, plan: Plan, row_count: int) -> bool:
    allowed = set(survey.classes if plan.task == "family" else list_possible_classes(plan))
    names = [*survey.classes, *survey.table_columns]
    return (
        sum(survey.classes.values()) == row_count
        and all(survey.classes.values())
        and set(survey.classes) <= allowed
        and len(survey.classes) <= MAX_CLASSES
        and len(set(survey.table_columns)) == len(survey.table_columns) <= MAX_COLUMNS
        and all(0 < len(name) <= 100 and name.isprintable() for name in names)
    )


def resolve_plan(plan: Plan, surveys: Sequence[pb.Survey]) -> Plan:
    """Set `plan.found` from `surveys`. If all traffic is declared clean, disable the classifier."""
    counts: Counter[str] = sum((Counter(dict(survey.classes)) for survey in surveys), Counter())
    # The most common column set, so that one site cannot change the features for all.
    columns = Counter(tuple(sorted(s.table_columns)) for s in surveys).most_common(1)[0][0]
    if plan.privacy.epsilon and (columns or len(counts) < 2 or BENIGN not in counts):
        cause = "--epsilon needs flow logs whose benign and malicious counts exceed the noise"
        raise FedidsError(f"{cause}, got {dict(counts)}", "add data or raise --epsilon.")
    if plan.initial_model:
        _check_initial_model(plan, counts, columns)
        columns = plan.found.columns
    if columns:
        plan = plan.with_overrides(features=plan.table_features, columns=columns, novelty=False)
    if not plan.initial_model:
        plan = plan.with_overrides(any_columns=plan.features == "behaviour" and not plan.extra)
        plan = plan.with_overrides(rounds_features=plan.features.startswith(_ROUNDED_FEATURES))
    # On flow logs, oversampling gains little and discloses each class's statistics to every site.
    if not (columns and plan.features.startswith("binned")) or plan.is_anomaly:
        plan = plan.with_overrides(stand_ins=0)
    if any(survey.declared_clean for survey in surveys):
        plan = plan.with_overrides(declared_clean=True)
    if any(survey.has_conversations for survey in surveys):
        plan = plan.with_overrides(has_conversations=True)
    if set(counts) == {BENIGN} and not (plan.initial_model or plan.is_anomaly):
        if plan.novelty and plan.found.declared_clean:
            binary_classes = BENIGN, MALICIOUS
            return plan.with_overrides(classes=binary_classes, prior=(0.5, 0.5), classifier=False)
        remedy = "add malicious rows, since a table or a plan with novelty=false needs two classes."
        if plan.novelty:
            remedy = "add malicious flows, or declare the traffic clean with --clean."
        raise FedidsError("The federation has only one class, benign", remedy)
    if BENIGN not in counts:
        problem = f"only one class, {min(counts)}" if len(counts) == 1 else "no benign flows"
        raise FedidsError(f"The federation has {problem}", "add benign flows at one site or more.")
    if len(counts) > MAX_CLASSES:
        cause = f"The data has {len(counts)} classes, and the limit is {MAX_CLASSES}"
        raise FedidsError(cause, "use --task four-class.")
    if plan.aggregation.guards and len(surveys) >= MIN_GUARDED_SITES:
        row_counts = [sum(survey.classes.values()) for survey in surveys]
        plan = plan.with_overrides(most_rows=compute_max_site_weight(row_counts))
    if plan.is_anomaly:
        return plan.with_overrides(classes=(BENIGN, MALICIOUS), prior=(0.5, 0.5))
    classes = (BENIGN, *sorted(counts.keys() - {BENIGN}))
    prior = [counts[name] / counts.total() for name in classes]
    if not plan.initial_model or classes == plan.found.classes:  # or the model's prior stays
        plan = plan.with_overrides(classes=classes, prior=prior, classifier=True)
    resolve_class_weights(plan)  # raises for an unknown class, before the first round
    return plan


def _check_initial_model(plan: Plan, counts: Counter[str], columns: Sequence[str]) -> None:
    """Raise unless the initial model, which `plan.found` describes, fits the sites' data."""
    if missing := [name for name in plan.found.columns if name not in columns]:
        problem = f"needs columns that the data lacks ({', '.join(missing[:12])})"
    elif columns and not plan.found.columns:
        problem = "needs flow logs, and the data is a numeric table"
    elif unknown := sorted(counts.keys() - plan.found.classes):
        problem = f"has the classes {', '.join(plan.found.classes)}, and the data has {unknown[0]}"
    else:
        return
    raise FedidsError(f"initial_model {problem}", "use matching data, or leave it out.")


def resolve_plan_from_flows(plan: Plan, flows: pl.DataFrame) -> Plan:
    return resolve_plan(plan, [build_survey(flows, plan)])
