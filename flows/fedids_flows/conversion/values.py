"""Type conversion and validation of one column.

polars converts the cells that have the usual syntax. Python normalizes the rest, once for each
distinct value. A normalizer raises ValueError with a description of the value that it expected.
"""

import ipaddress
import math
import re
import unicodedata
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from typing import NamedTuple

import polars as pl

from fedids_flows.schema import ABSENT_COLUMNS, COLUMN_TYPES, FLOW_COLUMNS

MAX_CELL_LENGTH = 255  # characters, since a sensor or a sample keeps many rows in memory
NULL_TOKENS = {"", "-", "(empty)", "null", "none"}
NULL_TOKENS |= {"nan", "-nan", "na", "n/a", "#n/a", "<na>", "nat"}
_CONN_STATES = "S0|S1|S2|S3|SF|SH|SHR|REJ|RSTO|RSTR|RSTOS0|RSTRH|OTH"
_ICMP_ALIASES = ("1", "58", "icmp6", "icmpv6", "ipv6-icmp")
_PROTOCOL_ALIASES = {"6": "tcp", "17": "udp"} | dict.fromkeys(_ICMP_ALIASES, "icmp")
_BOOLEANS = dict.fromkeys(("t", "true", "1"), True) | dict.fromkeys(("f", "false", "0"), False)
_OCTET = "(?:25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_IPV4 = rf"^{_OCTET}(?:\.{_OCTET}){{3}}$"
_UID = "^[0-9A-Za-z][!-~]{3,63}$"
# 01/02/2024 is excluded because it is ambiguous.
_DATE_FORMATS = [
    f"{date} %H:%M:%S{fraction}"
    for date in ("%d.%m.%Y", "%d %b %Y", "%b %d, %Y")
    for fraction in ("", ".%f")
]


class NotANumberError(ValueError):
    """A cell holds text where a number is expected."""


class CellProblem(NamedTuple):
    cell: object
    expected: str
    error_type: type[ValueError] = ValueError

    def describe(self, column: str) -> str:
        return f"{column} is {format_cell(self.cell)}, which is not {self.expected}"


type Problems = dict[int, CellProblem]  # by row index
type ConvertedColumn = tuple[pl.Series, Problems]
type Normalizer = Callable[[str], str | None]


def convert_column(column: str, cells: pl.Series) -> ConvertedColumn:
    """Convert `cells` to the type of `column`, or to floats if the schema lacks `column`."""
    if parse := _LENIENT_PARSERS.get(column):
        text = cast_to_text(cells)
        parsed = {cell: parse(cell.strip().lower()) for cell in text.unique().drop_nulls()}
        dtype = pl.Boolean if column.startswith("local") else pl.String
        return text.replace_strict(parsed, default=None, return_dtype=dtype), {}
    if isinstance(cells.dtype, pl.Datetime | pl.Date):
        cells = cells.cast(pl.Datetime) if cells.dtype == pl.Date else cells
        cells = cells.dt.round("1us").dt.epoch("us") / 1e6
    elif isinstance(cells.dtype, pl.Duration):
        cells = cells.dt.total_nanoseconds() / 1e9
    if COLUMN_TYPES.get(column) is pl.String:
        normalize, canonical = _TEXT_NORMALIZERS[column]
        text = cast_to_text(cells)
        cells = text if column == "uid" else text.unique()
        if canonical and (is_canonical := cells.str.contains(canonical)).all():
            return text, {}
        irregular = cells.filter(~is_canonical) if canonical else cells
        return _normalize_values(text, normalize, irregular)
    is_integer = FLOW_COLUMNS.get(column) is pl.Int64
    if cells.dtype.is_integer() and is_integer:
        return _check_range(column, cells, {})
    if cells.dtype.is_numeric() or cells.dtype == pl.Boolean:
        return _check_range(column, cells.cast(pl.Float64).fill_nan(None), {})
    text = cast_to_text(cells)
    if is_integer:
        counts = text.cast(pl.Int64, strict=False)  # exact, even where a float would not be
        if counts.null_count() == text.null_count():
            return _check_range(column, counts, {})
    normalize = _normalize_count if is_integer else _normalize_number
    normalize = _normalize_time if column == "ts" else normalize
    irregular = text.filter(text.cast(pl.Float64, strict=False).is_null()).unique()
    text, problems = _normalize_values(text, normalize, irregular)
    return _check_range(column, text.cast(pl.Float64, strict=False).fill_nan(None), problems)


def convert_columns(
    table: pl.DataFrame, schema_columns: Mapping[str, str]
) -> tuple[pl.DataFrame, dict[int, str]]:
    """Convert each key of `schema_columns` as its value. Also return why rows are invalid."""
    reasons: dict[int, str] = {}
    for name, schema_column in schema_columns.items():
        values, problems = convert_column(schema_column, table[name])
        table = table.with_columns(values.alias(name))
        reasons = {row: problem.describe(name) for row, problem in problems.items()} | reasons
    return table, reasons


def cast_to_text(cells: pl.Series) -> pl.Series:
    if cells.dtype == pl.List(pl.String):
        return cells.list.join(",")
    if cells.dtype.is_float():
        return cells.fill_nan(None).cast(pl.String).str.strip_suffix(".0")
    if cells.dtype.is_nested() or cells.dtype in (pl.Object, pl.Binary, pl.Duration):
        return pl.Series([None if cell is None else str(cell) for cell in cells], dtype=pl.String)
    return cells if cells.dtype == pl.String else cells.cast(pl.String)


def normalize_cell(cell: str) -> str | None:
    """Return `cell` in NFKC form and without padding, or None if it is a null token."""
    cell = unicodedata.normalize("NFKC", cell).strip().strip("\0")
    return None if cell.lower() in NULL_TOKENS else cell


def normalize_integer(cell: str) -> str:
    """Return `cell` as plain digits if it is an integer such as 6.0 or 1.70E+01, or else as is."""
    is_number = re.fullmatch(r"(?ai)-?\d+([.,]\d*)?(e[-+]?\d+)?", cell)
    number = float(cell.replace(",", ".")) if is_number else math.nan
    return str(int(number)) if number.is_integer() else cell


def parse_boolean(cell: str) -> bool | None:
    return _BOOLEANS.get(normalize_integer(cell).lower())


def format_cell(cell: object) -> str:
    """Format `cell` for a message: quoted, truncated, and with control characters escaped."""
    return repr(str(cell)[:40])


def _normalize_values(
    text: pl.Series, normalize: Normalizer, irregular: pl.Series
) -> ConvertedColumn:
    """Apply `normalize` to the cells of `text` whose value is among the distinct `irregular`."""
    replacements: dict[str, str | None] = {}
    invalid: dict[str, CellProblem] = {}
    for cell in irregular.drop_nulls().to_list():
        try:
            if len(cell) > MAX_CELL_LENGTH:
                raise ValueError(f"within {MAX_CELL_LENGTH} characters")
            value = normalize(stripped) if (stripped := normalize_cell(cell)) else None
        except ValueError as error:
            value, invalid[cell] = None, CellProblem(cell, str(error), type(error))
        if value != cell:
            replacements[cell] = value
    rows = text.is_in(list(invalid)).arg_true().to_list() if invalid else []
    problems = {row: invalid[text[row]] for row in rows}
    text = text.replace(replacements) if replacements else text
    if invalid:  # a copy releases the buffers of the invalid cells, which may be long
        text = pl.Series(text.name, text.to_list(), pl.String)
    return text, problems


def _check_range(column: str, numbers: pl.Series, problems: Problems) -> ConvertedColumn:
    """Add the `numbers` that are out of range for `column` to `problems`, and cast them all."""
    if column not in FLOW_COLUMNS or column == "flow_gap":
        return numbers.set(numbers.is_infinite(), None), problems
    if column == "ts" and isinstance(latest := numbers.max(), float) and latest > 1e11:
        for _ in ("milliseconds", "microseconds", "nanoseconds"):  # 1e11 s is in the year 5138
            numbers = (numbers / 1000).zip_with(numbers > 1e11, numbers)
    is_integer = FLOW_COLUMNS[column] is pl.Int64
    is_port = column in ("id.orig_p", "id.resp_p")
    limit, expected = (65535, "a port") if is_port else (2**63 - 1024, "a count")
    if not is_integer:
        limit, expected = 10**11, "a time" if column == "ts" else "a number of seconds"
    low, high = numbers.min(), numbers.max()
    fractions = is_integer and numbers.dtype.is_float()
    if fractions or (low is not None and not 0 <= low <= high <= limit):  # type: ignore[operator]
        floats = numbers.cast(pl.Float64)
        is_invalid = ~floats.is_between(0, limit) | ((floats != floats.floor()) & is_integer)
        problems |= {row: CellProblem(numbers[row], expected) for row in is_invalid.arg_true()}
    # Zeek's TSV has microsecond precision, so rounding makes every format give the same values.
    return numbers.cast(pl.Int64, strict=False) if is_integer else numbers.round(6), problems


def _require_match(pattern: str, cell: str, expected: str) -> str:
    if not re.fullmatch(pattern, cell, re.ASCII):
        raise ValueError(expected)
    return cell


def _normalize_number(cell: str) -> str:
    cell = cell.replace("\N{MINUS SIGN}", "-")
    if cell.lower() in ("true", "false"):
        return str(int(cell.lower() == "true"))
    if re.fullmatch(r"0x[0-9a-fA-F]{1,8}", cell):  # Argus' ports and tshark's flags
        return str(int(cell, 16))
    if re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", cell):
        raise ValueError("unambiguous, since its comma may mark decimals or thousands")
    if re.fullmatch(r"-?[1-9]\d{0,2}([, ]\d{3})+(\.\d+)?", cell):
        cell = cell.replace(",", "").replace(" ", "")
    if not re.fullmatch(r"(?ai)[-+]?((\d+(\.\d*)?|\.\d+)(e[-+]?\d+)?|inf|infinity)", cell):
        raise NotANumberError("a number")
    return cell


def _normalize_count(cell: str) -> str:
    has_thousands_comma = re.fullmatch(r"[1-9]\d{0,2},\d{3}", cell)
    return _normalize_number(cell.replace(",", "") if has_thousands_comma else cell)


def _normalize_time(cell: str) -> str:
    if re.fullmatch(r"[\d, ]+(\.\d+)?", cell):
        return _normalize_number(cell)
    cell = cell.upper().removesuffix(" UTC")
    for date_format in (None, *_DATE_FORMATS):
        with suppress(ValueError):
            if date_format:
                time = datetime.strptime(cell, date_format)
            else:
                time = datetime.fromisoformat(cell.replace("/", "-"))
            return repr(time.replace(tzinfo=time.tzinfo or UTC).timestamp())
    raise ValueError("a time in epoch seconds or with the year first (ISO 8601)")


def _normalize_address(cell: str) -> str:
    try:
        address = ipaddress.ip_address(cell.strip("[]").partition("%")[0])
    except ValueError:
        raise ValueError("an IP address") from None
    return str(getattr(address, "ipv4_mapped", None) or address)


def _normalize_protocol(cell: str) -> str:
    name = _require_match(r"\w[\w/.+-]*", normalize_integer(cell).lower().rstrip("."), "a protocol")
    name = _PROTOCOL_ALIASES.get(name, name)
    return name if name in ("tcp", "udp", "icmp") else "unknown_transport"


def _normalize_services(cell: str) -> str | None:
    tokens = set(re.split(r"[\s,;\[\]'\"]+", cell.lower())) - NULL_TOKENS
    # Zeek puts a minus sign before a service that it detected and then ruled out.
    names = sorted(token for token in tokens if not token.startswith("-"))
    return ",".join(_require_match(r"\w[\w/.+:-]*", name, "a service") for name in names) or None


def _parse_mac(cell: str) -> str | None:
    digits = re.sub(r"[:.-]", "", cell)
    return bytes.fromhex(digits).hex(":") if re.fullmatch("(?!0{12})[0-9a-f]{12}", digits) else None


# In these columns an invalid cell becomes null, and its row is kept.
_LENIENT_PARSERS: dict[str, Callable[[str], object]] = {
    **dict.fromkeys(("local_orig", "local_resp"), parse_boolean),
    **dict.fromkeys(("orig_l2_addr", "mac"), _parse_mac),
}

# Each text column's normalizer and, if its values seldom repeat, a regex for canonical values.
_TEXT_NORMALIZERS: dict[str, tuple[Normalizer, str | None]] = {
    "uid": (lambda cell: _require_match("[0-9A-Za-z][!-~]*", cell, "an identifier"), _UID),
    "id.orig_h": (_normalize_address, _IPV4),
    "id.resp_h": (_normalize_address, _IPV4),
    "proto": (_normalize_protocol, None),
    "service": (_normalize_services, None),
    "conn_state": (lambda cell: _require_match(_CONN_STATES, cell.upper(), "a Zeek state"), None),
    "history": (lambda cell: _require_match("[A-Za-z^]+", cell, "a Zeek history"), None),
    ABSENT_COLUMNS: (lambda cell: _require_match("[a-z_. ]+", cell, "a list of columns"), None),
}
