"""The steps from a block of cells to a flow table: type, drop text columns, label and filter."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import polars as pl

from fedids_base.errors import FedidsError
from fedids_flows import schema
from fedids_flows.conversion.labels import get_label_from_path, parse_label
from fedids_flows.conversion.matching import ColumnLayout
from fedids_flows.conversion.values import (
    MAX_CELL_LENGTH,
    NotANumberError,
    Problems,
    cast_to_text,
    convert_column,
)
from fedids_flows.operations import drop_rows, find_distinct_rows
from fedids_flows.read_stats import InvalidLines, ReadStats
from fedids_flows.schema import COLUMN_TYPES, LABEL_COLUMNS, SITE_COLUMNS, ColumnMapping

LINE = "line"  # the column of source line numbers in a parser's intermediate tables
MAX_TEXT_FRACTION = 0.01  # a measurement column with more text cells is dropped
_REQUIRED_COLUMNS = ("ts", "id.orig_p", "id.resp_p")  # never dropped from a flow log

type ColumnProblems = Mapping[str, Problems]
type Reasons = dict[int, str]  # why each invalid row is invalid, by row index


class NoColumnsError(FedidsError):
    """The table has only text columns."""


class TableConverter:
    """Converts the blocks under one header. A column that proves to be text stays dropped."""

    def __init__(
        self, names: Sequence[str], source: str, mapping: ColumnMapping, *, warn_unused: bool = True
    ) -> None:
        self.source, self.mapping = source, mapping or {}
        self.layout = ColumnLayout.from_header(names, source, self.mapping)
        self._unused_names = self.layout.find_unused_names() if warn_unused else []
        self._file_label = _find_file_label(self.layout, source, self.mapping)
        self._row_count, self._text_counts = 0, Counter[str]()

    def get_numeric_types(self) -> dict[int, type[pl.DataType]]:
        """Return the type, by index, of each column that a reader may itself parse as numbers."""
        dtypes = {i: COLUMN_TYPES.get(name, pl.String) for name, i in self.layout.indices.items()}
        for name, index in self.layout.measurements.items():
            if self._row_count and not self._text_counts[name]:
                dtypes[index] = pl.Float64
        return {index: dtype for index, dtype in dtypes.items() if dtype is not pl.String}

    def create_empty_table(self) -> pl.DataFrame:
        dtypes = {name: COLUMN_TYPES.get(name, pl.Float64) for name in self.layout.data_indices}
        return pl.DataFrame(schema=dtypes | LABEL_COLUMNS | SITE_COLUMNS)

    def convert(
        self,
        cells: pl.DataFrame,
        lines: Sequence[int],
        stats: ReadStats,
        malformed: InvalidLines = (),
    ) -> pl.DataFrame:
        """Convert the `cells` of `lines`, recording invalid and `malformed` lines in `stats`."""
        if not len(cells):
            stats.record_skipped_rows(self.source, malformed)
            return self.create_empty_table()
        flows, problems = _convert_data_columns(self.layout, cells)
        text_rows = _find_all_text_rows(self.layout, problems, len(cells))
        text_columns = self._detect_text_columns(cells, problems, text_rows, stats)
        self._drop_columns(text_columns, stats)
        _check_duplicates(self.layout, cells, self.source, stats.ignores_labels)
        stats.record_dropped_columns(self.source, self._unused_names, "not used by any feature")
        flows = _postprocess_dialect(self.layout, flows.drop(text_columns))
        labels, reasons = self._parse_labels(cells, lines, stats.ignores_labels)
        reasons |= _find_invalid_rows(self.layout, flows, problems)
        reasons |= dict.fromkeys(text_rows, "it has text instead of numbers")
        flows = flows.hstack(labels).with_columns(_convert_site_columns(self.layout, cells))
        invalid_lines = [(lines[row], reason) for row, reason in reasons.items()]
        stats.record_skipped_rows(self.source, [*malformed, *invalid_lines])
        stats.rows += flows.height - len(reasons)
        return drop_rows(flows, reasons)

    def _detect_text_columns(
        self, cells: pl.DataFrame, problems: ColumnProblems, text_rows: set[int], stats: ReadStats
    ) -> list[str]:
        """Count the text cells outside `text_rows`, and return the columns with too many."""
        layout, is_first_block, text_columns = self.layout, not self._row_count, []
        self._row_count += len(cells)
        for name, index in layout.data_indices.items():
            text_cells, half = _find_text_cells(problems[name]), len(cells) / 2
            if name in layout.measurements:
                self._text_counts[name] += len(text_cells - text_rows)
                is_text = self._text_counts[name] > MAX_TEXT_FRACTION * self._row_count
                is_text |= cells.dtypes[index].is_temporal()
                if self._text_counts[name] and not is_text:
                    stats.warn_once(f"Read text cells of {layout.names[index].strip()} as null.")
            elif schema.is_flow_log(layout.indices):
                is_text = name not in _REQUIRED_COLUMNS and len(text_cells) > max(4, half)
            else:  # a numeric table may use a schema column's name for anything
                is_text = bool(layout.measurements) and len(problems[name]) > half
            if is_text and (is_first_block or name in layout.measurements):
                text_columns.append(name)
        return text_columns

    def _drop_columns(self, text_columns: list[str], stats: ReadStats) -> None:
        names = [self.layout.names[self.layout.data_indices[name]].strip() for name in text_columns]
        self.layout = self.layout.drop_columns(text_columns)
        if not self.layout.data_indices:
            cause = f"{self.source} has neither Zeek's columns nor numeric ones"
            raise NoColumnsError(cause, "map them with --column SOURCE=ZEEK.")
        stats.record_dropped_columns(self.source, names, "not numeric")

    def _parse_labels(
        self, cells: pl.DataFrame, lines: Sequence[int], ignores_labels: bool
    ) -> tuple[pl.DataFrame, Reasons]:
        indices = {} if ignores_labels else self.layout.indices
        texts = {
            c: cast_to_text(cells.to_series(indices[c])) for c in LABEL_COLUMNS if c in indices
        }
        if self._file_label and not ignores_labels:
            texts["label"] = pl.repeat(self._file_label, cells.height, eager=True)
        nulls = pl.repeat(None, cells.height, dtype=pl.String, eager=True)
        raw_labels = pl.DataFrame({name: texts.get(name, nulls) for name in LABEL_COLUMNS})
        if not texts:
            return raw_labels, {}
        first_indices, inverse = find_distinct_rows(raw_labels.select(list(texts)))
        parsed: list[tuple[str | None, ...]] = []
        for row, label, detail in raw_labels.with_row_index()[first_indices].iter_rows():
            label, detail = (cell and cell[:MAX_CELL_LENGTH] for cell in (label, detail))
            try:
                parsed.append((*parse_label(label, detail), None))
            except ValueError as error:
                parsed.append((None, None, str(error)))
            except FedidsError as error:
                raise FedidsError(f"{self.source}, line {lines[row]}: {error}") from None
        labels = pl.DataFrame(parsed, LABEL_COLUMNS | {"reason": pl.String}, orient="row")[inverse]
        reasons = labels["reason"]
        rows = reasons.is_not_null().arg_true().to_list() if reasons.count() else []
        return labels.drop("reason"), {row: reasons[row] for row in rows}


def add_line_numbers(rows: pl.DataFrame, lines: Sequence[int]) -> pl.DataFrame:
    return rows.with_columns(pl.Series(LINE, lines, pl.Int64))


def convert_zeek_columns(rows: pl.DataFrame, source: str, stats: ReadStats) -> pl.DataFrame:
    """Convert `rows` in which a parser has already derived Zeek's columns and LINE."""
    names = [name for name in COLUMN_TYPES | LABEL_COLUMNS | SITE_COLUMNS if name in rows]
    return TableConverter(names, source, None).convert(rows[names], rows[LINE].to_list(), stats)


def _find_file_label(layout: ColumnLayout, source: str, mapping: Mapping[str, str]) -> str | None:
    is_requested = "label" in mapping.values()
    is_n_baiot = "mi_dir_l5_weight" in layout.measurements
    if "label" in layout.indices or not (is_requested or is_n_baiot):
        return None
    label = get_label_from_path(Path(source))
    return label if is_requested or re.match("benign|mirai|gafgyt", label) else None


def _convert_cells(layout: ColumnLayout, name: str, cells: pl.Series) -> tuple[pl.Series, Problems]:
    if name in LABEL_COLUMNS:
        return cast_to_text(cells).str.strip_chars(), {}
    preprocess = layout.dialect[name].preprocess if name in layout.dialect else None
    return convert_column(name, preprocess(cells) if preprocess else cells)


def _convert_data_columns(
    layout: ColumnLayout, cells: pl.DataFrame
) -> tuple[pl.DataFrame, ColumnProblems]:
    columns, problems = {}, {}
    for name, index in layout.data_indices.items():
        columns[name], problems[name] = _convert_cells(layout, name, cells.to_series(index))
    return pl.DataFrame(columns), problems


def _convert_site_columns(layout: ColumnLayout, cells: pl.DataFrame) -> list[pl.Expr]:
    return [
        pl.lit(convert_column(name, cells.to_series(layout.indices[name]))[0]).alias(name)
        if name in layout.indices
        else pl.lit(None, dtype).alias(name)
        for name, dtype in SITE_COLUMNS.items()
    ]


def _find_text_cells(problems: Problems) -> set[int]:
    return {row for row, problem in problems.items() if problem.error_type is NotANumberError}


def _find_all_text_rows(layout: ColumnLayout, problems: ColumnProblems, row_count: int) -> set[int]:
    """Return the rows with text in every mostly numeric measurement, such as a second header."""
    text_cells = (_find_text_cells(problems[name]) for name in layout.measurements)
    mostly_numeric = [rows for rows in text_cells if len(rows) < row_count / 2]
    return set.intersection(*mostly_numeric) if len(mostly_numeric) > 1 else set()


def _check_duplicates(
    layout: ColumnLayout, cells: pl.DataFrame, source: str, ignores_labels: bool
) -> None:
    """Raise if two columns of `cells` have one name, as in CICIDS2017, but different values."""
    used = layout.data_indices if ignores_labels else {**layout.indices, **layout.measurements}
    columns = {index: name for name, index in used.items()}
    for pair in (pair for pair in layout.duplicates if pair[0] in columns):
        one, other = (_convert_cells(layout, columns[pair[0]], cells.to_series(i))[0] for i in pair)
        if not one.equals(other):
            cause = f"{source} has two columns called {layout.names[pair[0]].strip()!r} that differ"
            raise FedidsError(cause, "rename or remove one.")


def _postprocess_dialect(layout: ColumnLayout, flows: pl.DataFrame) -> pl.DataFrame:
    for name, (_, _, expression) in layout.dialect.items():
        if expression is not None and set(expression.meta.root_names()) <= set(flows.columns):
            flows = flows.with_columns(expression.round(6).alias(name))
    return flows


def _find_invalid_rows(
    layout: ColumnLayout, flows: pl.DataFrame, problems: ColumnProblems
) -> Reasons:
    """Return the first problem of each invalid row. Text in a measurement is only a null."""
    reasons: Reasons = {}
    if all(column.has_nulls() for column in flows):
        empty_rows = flows.select(pl.all_horizontal(pl.all().is_null()).arg_true()).to_series()
        reasons |= dict.fromkeys(empty_rows, "it has no values")
    for name in reversed(flows.columns):
        for row, problem in problems[name].items():
            if name not in layout.measurements or problem.error_type is not NotANumberError:
                reasons[row] = problem.describe(name)
    return reasons
