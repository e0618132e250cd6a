"""Writers of flow tables, whose output reads back as the same table."""

import gzip
from pathlib import Path

import polars as pl

from fedids_base.files import atomic_write
from fedids_flows.schema import FLOW_COLUMNS

_ZEEK_TYPES = {name: "count" if t is pl.Int64 else "string" for name, t in FLOW_COLUMNS.items()}
_ZEEK_TYPES |= {"ts": "time", "duration": "interval", "flow_gap": "interval", "proto": "enum"}
_ZEEK_TYPES |= {"id.orig_h": "addr", "id.orig_p": "port", "id.resp_h": "addr", "id.resp_p": "port"}


def write_flows(flows: pl.DataFrame, path: str | Path) -> None:
    """Write `flows` as Parquet, gzipped CSV or CSV, according to the suffix of `path`."""
    suffix = Path(path).suffix.lower()
    with atomic_write(Path(path)) as temporary_path:
        if suffix == ".parquet":
            flows.write_parquet(temporary_path)
        elif suffix == ".gz":
            content = flows.write_csv(null_value="-").encode()
            temporary_path.write_bytes(gzip.compress(content, 6, mtime=0))
        else:
            flows.write_csv(temporary_path, null_value="-")


def write_labelled_log(flows: pl.DataFrame, path: Path) -> None:
    """Write `flows` as an IoT-23 conn log, whose last three columns are separated by spaces."""
    columns = [name for name in FLOW_COLUMNS if name in flows.columns]
    header = [
        "#separator \\x09",
        *("#set_separator\t,", "#empty_field\t(empty)", "#unset_field\t-", "#path\tconn"),
        "#open\t1970-01-01-00-00-00",  # a fixed time makes the output reproducible
        "\t".join(["#fields", *columns, "tunnel_parents   label   detailed-label"]),
        "\t".join(["#types", *(_ZEEK_TYPES[c] for c in columns), "set[string]   string   string"]),
    ]
    labels = pl.col("label").str.to_titlecase().fill_null("-"), pl.col("family").fill_null("-")
    rows = flows.select(*columns, tail=pl.format("-   {}   {}", *labels))
    open_file = gzip.open if path.suffix.lower() == ".gz" else open
    with atomic_write(path) as temporary_path, open_file(temporary_path, "wb") as file:
        file.write("\n".join([*header, ""]).encode())
        for part in rows.iter_slices(100_000):
            text = part.write_csv(
                include_header=False, separator="\t", null_value="-", float_precision=6
            )
            file.write(text.encode())
