"""The tables of the report: the paper's Tables 3 to 9, and one for each other suite."""

from collections.abc import Iterator, Sequence
from statistics import fmean, median
from typing import NamedTuple

from fedids_study.metrics import FIXED_FPR
from fedids_study.report import published
from fedids_study.report.groups import RunGroup, RunGroups, run_t_tests
from fedids_study.trial import EXPERIMENTS

_MISSING = "\N{EN DASH}"
_TITLES = {"exp1": "MLP, binary", "exp2": "residual, binary", "exp3": "residual, four classes"}
_SUITE_METRICS = {
    "accuracy": "Accuracy",
    "macro_f1": "Macro-F1",
    "accuracy_without_repeats": "Accuracy without repeats",
    "attacks_found": "Attacks found",
    "benign_flagged": "Benign flagged",
    "recall_at_fixed_fpr": f"Recall at {FIXED_FPR:.0%} false positives",
    "worst_site": "Worst site",
}
_SITE_METRICS = {"worst_site": "Worst site", "mean_site": "Mean of the sites"}
_CONTEXT_HEADINGS = ("Majority class", "Lookup table", "Seeds \N{MULTIPLICATION SIGN} splits")


class TableCell(NamedTuple):
    measured: str
    published: str = ""


class ReportTable(NamedTuple):
    number: int | None  # in the paper
    title: str
    index_headings: Sequence[str]  # for the columns that identify a row
    headings: Sequence[str]
    rows: Sequence[tuple[Sequence[str], Sequence[TableCell]]]
    note: str = ""


def build_paper_tables(paper: RunGroups) -> list[ReportTable]:
    builders = _build_class_table, _build_accuracy_table, _build_t_test_table, _build_cost_table
    tables = (*_build_metric_tables(paper), *(build(paper) for build in builders))
    return [table for table in tables if table.rows]


def build_suite_table(
    title: str, groups: RunGroups, *, include_upload: bool = False
) -> ReportTable:
    headings, rows = [*_SUITE_METRICS.values(), *_CONTEXT_HEADINGS], []
    for group in groups:
        cells = [TableCell(_format_size(group.upload_bytes_per_site))] if include_upload else []
        rows.append(((group.scenario, group.method), cells + _build_row(group, [*_SUITE_METRICS])))
    headings = ["Upload per site", *headings] if include_upload else headings
    return ReportTable(None, title, ("Setting", "Model"), headings, rows)


def build_worst_site_table(title: str, groups: RunGroups) -> ReportTable:
    rows = [((g.scenario, g.method), [_build_cell(g, m) for m in _SITE_METRICS]) for g in groups]
    return ReportTable(None, title, ("Setting", "Model"), [*_SITE_METRICS.values()], rows)


def build_site_table(groups: RunGroups) -> ReportTable:
    """Set each site's scores under the methods of `groups` side by side."""
    groups = RunGroups(group for group in groups if group.site_scores)
    methods, rows = groups.list_distinct("method"), []
    for scenario in groups.list_distinct("scenario"):
        in_scenario = groups.filter(scenario=scenario)
        scores = {group.method: group.site_scores for group in in_scenario}
        for site, metrics in in_scenario[0].first_run["per_site"].items():
            values = (_format_percent(scores.get(method, {}).get(site)) for method in methods)
            rows.append(((scenario, site), [*map(TableCell, (f"{metrics['rows']:,}", *values))]))
    note = (
        "Each score is a balanced accuracy in the first split, averaged over the seeds. One error "
        "in a class with few test flows lowers it sharply."
    )
    title, headings = "Each site, alone and federated", ["Test flows", *methods]
    return ReportTable(None, title, ("Setting", "Site"), headings, rows, note)


def describe_site_sizes(paper: RunGroups) -> str:
    """Compare the site sizes of exp2 and exp3 with the paper's. Return "" without non-IID runs."""
    sizes: dict[float, list[int]] = {}
    for group in paper.filter(partition="dirichlet"):
        if group.experiment != "exp1":
            counts = (sum(site) for run in group.runs.values() for site in run["sites"])
            sizes.setdefault(group.trial.partition_config.alpha, []).extend(counts)
    ranges = [f"alpha {alpha} gives {min(n):,} to {max(n):,} rows" for alpha, n in sizes.items()]
    if not ranges:
        return ""
    return (
        "The paper's alpha of 0.1 contradicts its site sizes of about 50 to 1,800 rows, since a "
        "draw at that alpha almost always leaves some of the 20 sites nearly empty. The non-IID "
        "rows of exp2 and exp3 follow its alpha, and those marked with another alpha approximate "
        f"its site sizes. Here, {', and '.join(ranges)}."
    )


def _build_metric_tables(paper: RunGroups) -> Iterator[ReportTable]:
    headings = ["Accuracy", "Precision", "Recall", "F1", "AUC", "MCC", "False-positive rate"]
    headings += _CONTEXT_HEADINGS
    for number, experiment in enumerate(EXPERIMENTS, 3):
        groups = _sort_by_method(paper.filter(experiment=experiment))
        metrics = (*published.METRICS, "fpr")
        rows = [((g.method, g.partition_label), _build_row(g, metrics)) for g in groups]
        note = "Precision, recall and F1 are those of the malicious class."
        if experiment == "exp3":
            note = "Scores are macro averages of each class against the rest."
        note = f"{note} {describe_site_sizes(groups)}".strip()
        title = f"{experiment}: {_TITLES[experiment]}"
        yield ReportTable(number, title, ("Features", "Training"), headings, rows, note)


def _build_class_table(paper: RunGroups) -> ReportTable:
    groups, rows = _sort_by_method(paper.filter(experiment="exp3")), []
    classes = list(dict.fromkeys(name for group in groups for name in group.first_run["classes"]))
    for group in groups:
        cells = []
        for name in classes:
            runs = [run["per_class"].get(name) for run in group.runs.values()]
            runs = [run for run in runs if run and run["rows"]]
            metrics = ("precision", "recall", "f1") if runs else ()
            means = [fmean(run[metric] for run in runs) for metric in metrics]
            reference = published.PER_CLASS.get(group.published_key, {}).get(name, ())
            measured = " / ".join(map(_format_percent, means)) or _MISSING
            cells.append(TableCell(measured, " / ".join(map(_format_percent, reference))))
        rows.append(((group.method, group.partition_label), cells))
    per_class = {name: scores for g in groups for name, scores in g.first_run["per_class"].items()}
    return ReportTable(
        6,
        "exp3 by class: precision / recall / F1",
        ("Features", "Training"),
        [f"{name} ({per_class[name]['rows']:,} test flows)" for name in classes],
        rows,
        "The paper's classes are benign, dos, probe and web-attack. The paper does not state "
        "which attacks belong to each class.",
    )


def _build_accuracy_table(paper: RunGroups) -> ReportTable:
    columns = list(dict.fromkeys((g.experiment, g.method) for g in _sort_by_method(paper)))
    rows = []
    for label in paper.list_distinct("partition_label"):
        groups = [paper.find(experiment=e, method=m, partition_label=label) for e, m in columns]
        cells = [_build_cell(g, "accuracy") if g else TableCell(_MISSING) for g in groups]
        rows.append(((label,), cells))
    headings = [f"{experiment}, {features}" for experiment, features in columns]
    title = "Accuracy across the experiments"
    return ReportTable(7, title, ("Training",), headings, rows, describe_site_sizes(paper))


def _build_t_test_table(paper: RunGroups) -> ReportTable:
    rows = []
    for test in run_t_tests(paper):
        p = _MISSING if test.p is None else "<0.001" if test.p < 0.001 else f"{test.p:.3f}"
        t, published_t = ("" if x is None else f"{x:.2f}" for x in (test.t, test.published_t))
        cells = [TableCell(f"{100 * test.difference:+.1f}"), TableCell(t or _MISSING, published_t)]
        cells.append(TableCell(p, test.published_p or ""))
        rows.append(((test.experiment, test.comparison), cells))
    return ReportTable(
        8,
        "Paired t-tests on accuracy",
        ("Experiment", "Comparison"),
        ("Difference, points", "t", "p"),
        rows,
        "With several split seeds, each split is one pair. With one, each seed is a pair, so a "
        "test measures only the variation between seeds, and non-IID runs are not tested because "
        "they share one partition. A constant difference has no test.",
    )


def _build_cost_table(paper: RunGroups) -> ReportTable:
    rows = []
    for experiment in EXPERIMENTS:
        federated = (g for g in paper.filter(experiment=experiment) if g.partition != "centralized")
        if not (group := next(federated, None)):
            continue
        run = group.first_run
        total_bytes = run["bytes_sent"] + run["bytes_received"]
        count, size, rounds, site_traffic, duration = published.COSTS.get(experiment, [""] * 5)
        cells = [
            TableCell(f"{run['parameters']:,}", count),
            TableCell(_format_size(4 * run["parameters"]), size),
            TableCell(_format_size(run["model_bytes"])),
            TableCell(str(group.trial.plan.rounds), rounds),
            TableCell(_format_size(total_bytes / run["updates"] / 2), size),
            TableCell(_format_size(total_bytes / len(run["sites"])), site_traffic),
            TableCell(f"{median(r['seconds'] for r in group.runs.values()):.1f} s", duration),
        ]
        rows.append(((f"{experiment}: {group.method}, {group.partition_label}",), cells))
    headings = ["Parameters", "Parameter size", "Model file", "Rounds", "Message size"]
    return ReportTable(
        9,
        "Size, traffic and time",
        ("Run",),
        [*headings, "Traffic per site", "Run time"],
        rows,
        "Traffic is the measured size of the messages in both directions, without TLS. The paper "
        "counts only parameters, and assumes that every site trains in every round. The measured "
        "time is the median over the seeds, on one CPU core; the paper's is on an RTX 3090.",
    )


def _sort_by_method(groups: RunGroups) -> RunGroups:
    methods = groups.list_distinct("method")
    return RunGroups(sorted(groups, key=lambda group: methods.index(group.method)))


def _build_row(group: RunGroup, metrics: Sequence[str]) -> list[TableCell]:
    """Build a cell for each of `metrics`, followed by the cells of `_CONTEXT_HEADINGS`."""
    baselines = [_format_percent(group.compute_mean(name)) for name in ("majority", "lookup")]
    context = map(
        TableCell, (*baselines, f"{group.seed_count} \N{MULTIPLICATION SIGN} {group.split_count}")
    )
    return [*(_build_cell(group, metric) for metric in metrics), *context]


def _build_cell(group: RunGroup, metric: str) -> TableCell:
    measured = _format_mean(group.compute_mean(metric), group.compute_stdev(metric))
    if group.has_one_skewed_partition and (scores := group.get_scores(metric)):
        low, high = _format_percent(min(scores)), _format_percent(max(scores))
        measured += f" ({low}\N{EN DASH}{high})" if low != high else ""
    reference = group.get_published_score(metric)
    return TableCell(measured, _format_mean(*reference) if reference else "")


def _format_mean(mean: float | None, stdev: float | None) -> str:
    return _format_percent(mean) + ("" if stdev is None else f" ± {_format_percent(stdev)}")


def _format_percent(fraction: float | None) -> str:
    return _MISSING if fraction is None else f"{100 * fraction:.1f}"


def _format_size(size: float) -> str:
    return f"{size / 2**20:,.1f} MiB" if size >= 2**20 else f"{size / 2**10:.1f} KiB"
