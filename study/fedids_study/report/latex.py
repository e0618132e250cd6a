"""The tables of the report as LaTeX, for a document that loads booktabs and graphicx."""

import re
from collections.abc import Iterable

from fedids_study.report.tables import ReportTable

_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "#$%&_{}"}
    | {character: f"{{{character}}}" for character in "[*"}  # which \\ would read as its options
    | {"\\": r"\textbackslash{}", "^": r"\textasciicircum{}", "~": r"\textasciitilde{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
)


def render_latex_table(table: ReportTable) -> str:
    """Render `table` as a float that fits the line, with published values in italic rows."""
    rows = []
    for labels, cells in table.rows:
        rows.append(_render_row([*labels, *(cell.measured for cell in cells)]))
        if any(references := [cell.published for cell in cells]):
            padding = [""] * (len(labels) - 1)
            rows.append(_render_row([*padding, "published", *references], r"\itshape "))
    caption = f"{table.title}. {table.note}"
    return rf"""% Requires \usepackage{{booktabs,graphicx}}.
\begin{{table}}
\centering
\caption{{{_escape_text(caption)}}}
\resizebox{{\ifdim\width>\linewidth\linewidth\else\width\fi}}{{!}}{{%
\begin{{tabular}}{{{"l" * len(table.index_headings)}{"r" * len(table.headings)}}}
\toprule
{_render_row([*table.index_headings, *table.headings])}
\midrule
{"\n".join(rows)}
\bottomrule
\end{{tabular}}}}
\end{{table}}
"""


def _render_row(cells: Iterable[str], font: str = "") -> str:
    return " & ".join(cell and font + _escape_text(cell) for cell in cells) + r" \\"


def _escape_text(text: str) -> str:
    return re.sub(r"[\s\x00-\x1f\x7f]+", " ", text).strip().translate(_ESCAPES)
