"""The HTML page of the report, and the metadata in study.json."""

import platform
from base64 import b64encode
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Any, NamedTuple

import matplotlib
from jinja2 import Environment, PackageLoader, StrictUndefined

from fedids_flows.datasets.synthetic import is_synthetic
from fedids_flows.schema import MALICIOUS
from fedids_study.grid import Grid
from fedids_study.report.csv_export import render_csv_files
from fedids_study.report.figures import STYLE, RenderedFigure, plot_paper_figures, plot_suite_figure
from fedids_study.report.findings import summarize_findings
from fedids_study.report.groups import RunGroups
from fedids_study.report.latex import render_latex_table
from fedids_study.report.tables import (
    ReportTable,
    build_paper_tables,
    build_site_table,
    build_suite_table,
    build_worst_site_table,
)
from fedids_study.result_store import ResultStore
from fedids_study.study import Study
from fedids_study.suites import LOCAL_ONLY, Suite

_LIBRARIES = ("fedids", "torch", "numpy", "polars", "scikit-learn", "scipy", "biopython")


class ReportSection(NamedTuple):
    name: str
    suite: Suite
    tables: Sequence[ReportTable]
    figures: Sequence[RenderedFigure]


def write_report(study: Study, store: ResultStore) -> list[str]:
    """Write the report of `study` to `store`, and return the findings of its summary."""
    groups = RunGroups.from_results(study.trials, study.results)
    with matplotlib.rc_context(STYLE):
        sections = [
            _build_section(name, suite, suite_groups)
            for name, suite in study.selection.suites_by_name.items()
            if (suite_groups := groups.filter(suite=name))
        ]
    findings = [*_iter_notes(study), *summarize_findings(groups)]
    metadata = _collect_metadata(study) | {"findings": findings}
    loader = PackageLoader(__package__, ".")
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined)
    environment.filters["base64"] = lambda content: b64encode(content).decode()
    figures = [figure for section in sections for figure in section.figures]
    tables = {
        f"{section.name}-{table.number}" if table.number else section.name + "-sites" * index: table
        for section in sections
        for index, table in enumerate(section.tables)
    }
    files: dict[str, bytes | str] = {
        **{f"tables/{name}.csv": text for name, text in render_csv_files(groups).items()},
        **{f"tables/{name}.tex": render_latex_table(table) for name, table in tables.items()},
        **{f"figures/{figure.name}.png": figure.png for figure in figures},
        **{f"figures/{figure.name}.svg": figure.svg for figure in figures},
        store.report_path.name: environment.get_template("page.html").render(
            metadata, sections=sections, plans=_collect_preset_settings(groups)
        ),
    }
    store.save_report(metadata, files)
    return findings


def _build_section(name: str, suite: Suite, groups: RunGroups) -> ReportSection:
    if name == "paper":
        return ReportSection(name, suite, build_paper_tables(groups), [*plot_paper_figures(groups)])
    if name == "personalisation":
        tables = [build_worst_site_table(suite.title, groups)]
    else:
        tables = [build_suite_table(suite.title, groups, include_upload=name == "compression")]
    if groups.find(method=LOCAL_ONLY.name) and (table := build_site_table(groups)).rows:
        tables.append(table)
    return ReportSection(name, suite, tables, [plot_suite_figure(name, groups)])


def _iter_notes(study: Study) -> Iterator[str]:
    if is_synthetic(study.dataset.flows):
        yield "The traffic is synthetic, so the scores do not apply to real networks."
    if rounds := study.selection.rounds:
        yield f"Every run used --rounds {rounds} instead of its preset's number of rounds."
    if study.failed:
        yield f"{len(study.failed)} of the runs failed, and are excluded from the means."
    if isinstance(study.selection, Grid):
        yield from study.selection.summarize_selection(study.runs)


def _collect_metadata(study: Study) -> dict[str, Any]:
    flows, first_trial = study.dataset.flows, study.runs[0][0]
    return {
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
        "data": {
            "files": study.dataset.compute_file_checksums(),
            "checksum": study.dataset.checksum,
            "flows": len(flows),
            "labelled": flows["label"].count(),
            "malicious": int((flows["label"] == MALICIOUS).sum()),
            "without_ipv4": study.dataset.non_ipv4_flow_count,
            "subset": first_trial.partition_config.subset,
            "used_whole": study.dataset.is_too_small_for_subset(first_trial),
        },
        "filters": {name: value for name, value in asdict(study.selection).items() if value},
        "left_out": study.describe_excluded_trials(),
        "versions": {"python": platform.python_version(), **{n: version(n) for n in _LIBRARIES}},
        "machine": platform.platform(),
        "runs": sorted(study.results),
    }


def _collect_preset_settings(groups: RunGroups) -> dict[str, dict[str, Any]]:
    """Return the settings of one run of each preset, preferring a non-IID run."""
    plans: dict[str, dict[str, Any]] = {}
    for group in sorted(groups, key=lambda g: g.trial.partition_config.partition != "dirichlet"):
        plan, config = group.trial.plan, group.trial.partition_config
        if not any(settings["preset"] == plan.preset for settings in plans.values()):
            settings = config.model_dump() | plan.to_flat_dict(exclude={"preset", "seed", "found"})
            plans[f"{group.method} in {group.scenario}"] = {"preset": plan.preset, **settings}
    return plans
