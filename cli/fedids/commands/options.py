"""Options that several commands share, and their parsers. A dataclass is a group of options."""

import re
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from fedids_base.errors import FedidsError

if TYPE_CHECKING:
    from fedids_common.plan import Plan

_DATA_HELP = "Flow logs, packet captures, CSV or Parquet: files, directories, or - for stdin."
DataArgument = Annotated[list[Path], Argument(metavar="DATA...", help=_DATA_HELP)]
_COLUMN_HELP = "Read your column NAME as the Zeek column ZEEK, or as label or family. Repeatable."
ColumnOption = Annotated[list[str] | None, Option(metavar="NAME=ZEEK", help=_COLUMN_HELP)]
_CLEAN_HELP = "Label the flows in this period benign; `all` means every flow. Repeatable."
CleanOption = Annotated[list[str] | None, Option(metavar="FROM..TO", help=_CLEAN_HELP)]
_METRICS_HELP = "Serve Prometheus metrics, on loopback unless HOST is given."
MetricsOption = Annotated[str | None, Option(metavar="[HOST:]PORT", help=_METRICS_HELP)]
_CONSOLE_HELP = "Serve the web console, on loopback unless HOST is given."
ConsoleOption = Annotated[str | None, Option(metavar="[HOST:]PORT", help=_CONSOLE_HELP)]
GroupingOption = Annotated[Path | None, Option(help="A TOML file that maps families to classes.")]
ClientsOption = Annotated[int | None, Option(help="The number of sites.")]
KnownBadOption = Annotated[
    list[Path] | None, Option(help="A file of malicious addresses and domains. Repeatable.")
]
DeviceOption = Annotated[str, Option(help="The training device: auto, cpu or cuda.")]
EngineOption = Annotated[
    str, Option(help="The training engine: auto, plain, or compiled (native code or a CUDA graph).")
]
ServerStateOption = Annotated[Path, Option(help="The server's state directory.")]
TokenFileOption = Annotated[Path | None, Option(help="Write the join token to this file.")]
JsonOption = Annotated[bool, Option("--json", envvar="FEDIDS_JSON", help="Print JSON.")]
OverwriteOption = Annotated[bool, Option("--overwrite", help="Replace existing output.")]

DEFAULT_SERVER_STATE = Path("state/server")
_FEATURES_HELP = (
    "The feature set: a source (behaviour, basic, paper, paper-code, numeric, numeric-log or a "
    "plug-in), an encoding (amino, amino-ascii, pca, binned, asinh or trees), or ENCODING:SOURCE."
)
_PARTITION_HELP = "The partition: iid, dirichlet, inner-dirichlet, shards, by-file or centralized."
_SECONDS_PER_UNIT = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}


@dataclass(frozen=True)
class TaskArguments:
    """The options that define the classification task."""

    preset: Annotated[str, Option(help="The base plan: default, fedavg or exp1-exp3.")] = "default"
    task: Annotated[str | None, Option(help="binary, four-class, family or anomaly.")] = None
    grouping: GroupingOption = None

    def to_keywords(self) -> dict[str, Any]:
        """Return these options as keyword arguments of `fedids.train` and `build_plan`."""
        values = dict(vars(self))
        return {"settings": dict(map(parse_setting, values.pop("set", None) or ()))} | values

    def to_plan(self) -> Plan:
        from fedids.api.planning import build_plan

        return build_plan(**self.to_keywords())


@dataclass(frozen=True)
class PlanArguments(TaskArguments):
    """Options named after fields of `Plan`. docker-compose.yml must forward each of them."""

    rounds: Annotated[int | None, Option(help="The number of training rounds.")] = None
    fraction: Annotated[float | None, Option(help="The fraction of sites in each round.")] = None
    features: Annotated[str | None, Option(help=_FEATURES_HELP)] = None
    strategy: Annotated[
        str | None, Option(help="The aggregation strategy, such as fedavg, fedprox or median.")
    ] = None
    seed: Annotated[int | None, Option(help="The seed for initialisation and training.")] = None
    epsilon: Annotated[
        float | None, Option(help="Train with differential privacy, with this total budget.")
    ] = None
    secure: Annotated[
        bool | None, Option("--secure", help="Use secure aggregation: the server sees only sums.")
    ] = None
    set: Annotated[
        list[str] | None,
        Option(metavar="KEY=VALUE", help="Set a field of the plan, as in epochs=2. Repeatable."),
    ] = None


@dataclass(frozen=True)
class PartitionArguments:
    """Options named after fields of `PartitionConfig`."""

    partition: Annotated[str | None, Option(help=_PARTITION_HELP)] = None
    alpha: Annotated[float | None, Option(help="The Dirichlet alpha; smaller skews more.")] = None
    split_seed: Annotated[int | None, Option(help="The seed of the split and partition.")] = None
    min_partition_size: Annotated[int | None, Option(help="The fewest rows of a site.")] = None
    num_shards_per_partition: Annotated[int | None, Option(help="The shards of each site.")] = None


def parse_duration(text: str, option: str) -> float:
    """Convert `text`, the value of `option`, from a form such as 90, 15m or 7d to seconds."""
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?|inf)\s*([smhd]?)", text.strip().lower())):
        raise FedidsError(f"{option} {text!r} is not a length of time, such as 30s, 15m or 7d.")
    return float(match[1]) * _SECONDS_PER_UNIT[match[2]]


def parse_setting(pair: str, option: str = "--set") -> tuple[str, Any]:
    """Split `pair`, a KEY=VALUE of `option`. The value is TOML, or else an unquoted string."""
    key, separator, text = pair.partition("=")
    if not separator:
        raise FedidsError(f"{option} {pair} is not KEY=VALUE, as in epochs=2.")
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        value = text
    return key.strip().replace("-", "_"), value


def parse_columns(pairs: list[str] | None) -> dict[str, str]:
    """Convert the NAME=ZEEK `pairs` of --column to a mapping."""
    mapping: dict[str, str] = {}
    for pair in pairs or []:
        source_column, _, zeek_column = (part.strip() for part in pair.rpartition("="))
        if not source_column or not zeek_column:
            raise FedidsError(f"--column {pair} is not NAME=ZEEK, as in sender=id.orig_h.")
        if source_column in mapping or zeek_column.lower() in mapping.values():
            raise FedidsError(f"--column {pair} repeats a column; map each column once.")
        mapping[source_column] = zeek_column.lower()
    return mapping
