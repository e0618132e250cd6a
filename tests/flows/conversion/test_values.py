import polars as pl
import pytest

from fedids_flows.conversion.values import NotANumberError, convert_column


@pytest.mark.parametrize(
    ("cell", "error_type"), [("GET", NotANumberError), ("1,234", ValueError), ("-1", ValueError)]
)
def test_cell_problem_distinguishes_text_from_invalid_numbers(cell, error_type):
    _, problems = convert_column("duration", pl.Series(["1.5", cell]))
    assert {row: problem.error_type for row, problem in problems.items()} == {1: error_type}


def test_overlong_cell_is_invalid_and_released():
    values, problems = convert_column("service", pl.Series(["dns", "a" * 100_000]))
    assert (values.to_list(), list(problems)) == (["dns", None], [1])
    assert values.to_arrow(compat_level=pl.CompatLevel.newest()).get_total_buffer_size() < 1000
