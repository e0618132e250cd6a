"""The figures of the report."""

import io
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from fedids_study.metrics import ROC_GRID
from fedids_study.report.groups import RunGroups
from fedids_study.trial import EXPERIMENTS

_WIDTH_INCHES = 10.5
# The Okabe-Ito palette, which is safe for colour-blind readers.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#E69F00", "#CC79A7", "#56B4E9", "#000000")
_MAJORITY_LINE: dict[str, Any] = {"color": "0.35", "linestyle": ":", "label": "majority class"}
STYLE: dict[Any, Any] = {
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.prop_cycle": f"cycler(color={_COLOURS})",
    "svg.hashsalt": "fedids",  # makes the SVG output deterministic
    "legend.frameon": False,
    "text.parse_math": False,  # class and file names are user input
}


class RenderedFigure(NamedTuple):
    name: str
    title: str
    caption: str
    png: bytes
    svg: bytes


def plot_paper_figures(paper: RunGroups) -> Iterator[RenderedFigure]:
    kinds: list[tuple[str, Callable[[RunGroups], Figure], str]] = [
        ("convergence", _plot_convergence, "The mean and range over the runs."),
        ("ROC curves", _plot_roc, "The mean over the runs, macro-averaged for over two classes."),
        ("confusion matrices", _plot_confusion, "Mean test flow counts, shaded within each row."),
        ("skew", _plot_label_skew, "The training flows of each site in the first split, by class."),
    ]
    for experiment in EXPERIMENTS:
        if groups := paper.filter(experiment=experiment):
            for kind, plot, caption in kinds:
                name, title = f"{experiment}-{kind.split()[0].lower()}", f"{experiment}: {kind}"
                yield RenderedFigure(name, title, caption, *_render_figure(plot(groups)))


def plot_suite_figure(name: str, groups: RunGroups) -> RenderedFigure:
    metric = "worst_site" if name == "personalisation" else "accuracy"
    held_out = [group for group in groups if group.trial.scenario.held_out]
    if with_attacks := RunGroups(group for group in held_out if group.get_scores("attacks_found")):
        metric, groups = "attacks_found", with_attacks  # one class dominates most captures
    scenarios, methods = groups.list_distinct("scenario"), groups.list_distinct("method")
    column_count = len(scenarios) if len(scenarios) <= 4 else 3
    row_count = math.ceil(len(scenarios) / column_count)
    height = row_count * (0.65 + 0.24 * len(methods)) + 0.4
    figure = Figure((_WIDTH_INCHES, height), layout="constrained")
    grid = figure.subplots(row_count, column_count, sharex=True, sharey=True, squeeze=False)
    for axes, scenario in zip(grid.flat, scenarios, strict=False):
        for group in groups.filter(scenario=scenario):
            y, scores = methods.index(group.method), group.get_scores(metric)
            colour = _COLOURS[0 if group.trial.method.preset else 1]
            axes.barh(y, np.mean(scores), 0.7, color=colour, alpha=0.4)
            axes.plot(scores, [y] * len(scores), "|", color=colour, markersize=8)
            label_x = 0.03 + (max(scores) if min(scores) < 0.2 else 0)  # avoids the seed markers
            axes.text(label_x, y, f"{100 * np.mean(scores):.1f}", va="center", size=8)
        if metric == "accuracy":
            axes.axvline(group.get_scores("majority")[0], **_MAJORITY_LINE)
        axes.set(title=scenario, xlim=(0, 1.08), ylim=(len(methods) - 0.5, -0.5))
        axes.set_xticks([0, 0.5, 1], ["0%", "50%", "100%"])
        axes.set_yticks(range(len(methods)), methods)
    for unused_axes in grid.flat[len(scenarios) :]:
        unused_axes.set_visible(False)
    _add_legend(figure)
    title, caption = metric.replace("_", " "), "Each bar is a mean, and each tick is one run."
    return RenderedFigure(name, title.capitalize(), caption, *_render_figure(figure))


def _create_panels(groups: RunGroups, height: float) -> tuple[Figure, list[tuple[Axes, RunGroups]]]:
    """Create one panel for each partition, on shared axes, and pair it with its groups."""
    labels = groups.list_distinct("partition_label")
    figure = Figure((_WIDTH_INCHES * (len(labels) + 1) / 4, height), layout="constrained")
    row = figure.subplots(1, len(labels), sharex=True, sharey=True, squeeze=False)[0]
    for axes, label in zip(row, labels, strict=True):
        axes.set_title(label)
    return figure, [(axes, groups.filter(partition_label=axes.get_title())) for axes in row]


def _plot_convergence(groups: RunGroups) -> Figure:
    figure, panels = _create_panels(groups, 2.9)
    for axes, panel_groups in panels:
        for group in panel_groups:
            rounds = [record["round"] for record in group.first_run["history"]]
            histories = [run["history"] for run in group.runs.values()]
            curves = np.array([[record["accuracy"] for record in history] for history in histories])
            (line,) = axes.plot(rounds, curves.mean(0), ".-", markersize=3, label=group.method)
            low, high = curves.min(0), curves.max(0)
            axes.fill_between(rounds, low, high, color=line.get_color(), alpha=0.15, linewidth=0)
    y_minimum = panels[0][0].get_ylim()[0]
    for axes, panel_groups in panels:
        if (majority := panel_groups[0].get_scores("majority")[0]) > y_minimum:
            axes.axhline(majority, **_MAJORITY_LINE)
        axes.set_xlabel("round")
        axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5], integer=True))
        axes.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5]))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    panels[0][0].set_ylabel("test accuracy")
    _add_legend(figure)
    return figure


def _plot_roc(groups: RunGroups) -> Figure:
    figure, panels = _create_panels(groups, 3.2)
    for axes, panel_groups in panels:
        for group in filter(lambda group: group.first_run["roc"], panel_groups):
            curve = np.mean([run["roc"] for run in group.runs.values()], axis=0)
            label = f"{group.method}, AUC {group.compute_mean('auc'):.3f}"
            axes.plot([0, *ROC_GRID], [0, *curve], label=label)
        axes.plot([0, 1], [0, 1], ":", color="0.45", label="chance")
        axes.set_xlabel("false-positive rate")
        axes.legend(loc="lower right")
    panels[0][0].set_ylabel("true-positive rate")
    return figure


def _plot_confusion(groups: RunGroups) -> Figure:
    methods, partitions = groups.list_distinct("method"), groups.list_distinct("partition_label")
    height = len(methods) * (1.1 + 0.3 * len(groups[0].first_run["classes"]))
    figure = Figure((_WIDTH_INCHES * (len(partitions) + 1) / 4, height), layout="constrained")
    grid = figure.subplots(len(methods), len(partitions), squeeze=False)
    for group in groups:
        axes = grid[methods.index(group.method), partitions.index(group.partition_label)]
        classes, counts = group.compute_mean_confusion()
        fractions = counts / counts.sum(1, keepdims=True).clip(1)
        axes.imshow(fractions, cmap="Blues", vmin=0, vmax=1, aspect="auto")
        for (row, column), count in np.ndenumerate(counts):
            colour = "white" if fractions[row, column] > 0.55 else "black"
            axes.text(column, row, f"{count:,.0f}", ha="center", va="center", color=colour)
        axes.set_xticks(range(len(counts)), classes)
        axes.set_yticks(range(len(counts)), classes)
        axes.set_title(f"{group.method}, {group.partition_label}")
    figure.supxlabel("predicted class", size=9)
    figure.supylabel("true class", size=9)
    return figure


def _plot_label_skew(groups: RunGroups) -> Figure:
    federated = RunGroups(group for group in groups if len(group.first_run["sites"]) > 1)
    figure, panels = _create_panels(federated or groups, 2.7)
    for axes, (group, *_) in panels:
        counts = np.array(group.first_run["sites"])
        sites, offsets = range(1, len(counts) + 1), counts.cumsum(1) - counts
        for index, name in enumerate(group.first_run["classes"]):
            axes.bar(sites, counts[:, index], bottom=offsets[:, index], label=name)
        axes.set(xlabel="site", xticks=sites[:: 1 + len(sites) // 12])
    panels[0][0].set_ylabel("training flows")
    _add_legend(figure)
    return figure


def _add_legend(figure: Figure) -> None:
    handles = {
        label: handle
        for axes in figure.axes
        for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    if handles:
        figure.legend(list(handles.values()), list(handles), loc="outside lower center", ncols=6)


def _render_figure(figure: Figure) -> tuple[bytes, bytes]:
    png, svg = io.BytesIO(), io.BytesIO()
    figure.savefig(png, format="png", dpi=150)
    figure.set_layout_engine("none")  # reuses the layout, which is the slowest step
    figure.savefig(svg, format="svg", metadata={"Date": None})
    return png.getvalue(), svg.getvalue()
