"""The results as CSV tables in long format, with one observation in each row."""

from collections.abc import Iterator
from typing import Any

import polars as pl

from fedids_study.report.groups import RunGroup, RunGroups, run_t_tests

type _Row = dict[str, Any]
_COSTS = ("parameters", "model_bytes", "bytes_sent", "bytes_received", "seconds")


def render_csv_files(groups: RunGroups) -> dict[str, str]:
    tables = {"t_tests": [test._asdict() for test in run_t_tests(groups.filter(suite="paper"))]}
    for group in groups:
        index = {"suite": group.suite, "setting": group.scenario, "model": group.method}
        for table_name, row in _iter_rows(group):
            tables.setdefault(table_name, []).append(index | row)
    return {name: _render_csv(rows) for name, rows in tables.items() if rows}


def _iter_rows(group: RunGroup) -> Iterator[tuple[str, _Row]]:
    for metric in group.first_run["scores"]:
        row: _Row = {"score": metric, "seeds": group.seed_count, "splits": group.split_count}
        row |= {"mean": group.compute_mean(metric), "sd": group.compute_stdev(metric)}
        mean, stdev = group.get_published_score(metric) or (None, None)
        yield "summary", row | {"published_mean": mean, "published_sd": stdev}
    partitions = {split_seed: run for (split_seed, _), run in group.runs.items()}
    for split_seed, run in partitions.items():
        for site, counts in enumerate(run["sites"], 1):
            for name, count in zip(run["classes"], counts, strict=True):
                row = {"split_seed": split_seed, "site": site, "class": name}
                yield "partitions", row | {"flows": count}
    for (split_seed, seed), run in group.runs.items():
        seeds = {"seed": seed, "split_seed": split_seed}
        costs = {key: run.get(key) for key in ("test_rows", "repeats", *_COSTS)}
        yield "runs", seeds | run["scores"] | costs
        for name, scores in run.get("per_site", {}).items():
            yield "per_site", {**seeds, "site": name, **scores}
        for record in run.get("history", ()):
            yield "rounds", seeds | record
        for name, counts in zip(run["classes"], run["confusion_matrix"], strict=True):
            row = {**seeds, "class": name}
            yield "per_class", row | run["per_class"][name]
            for predicted, count in zip(run["classes"], counts, strict=True):
                yield "confusion", row | {"predicted": predicted, "flows": count}


def _render_csv(rows: list[_Row]) -> str:
    # Class names are user input, so escape those that a spreadsheet would run as a formula.
    escaped = pl.col(pl.String).str.replace(r"^([=+\-@\t\r])", "'$1")
    return pl.DataFrame(rows, infer_schema_length=None).with_columns(escaped).write_csv()
