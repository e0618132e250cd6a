"""Federated optimisation strategies, one per file."""

from fedids_common.plugins import PluginRegistry
from fedids_common.strategies.base import Strategy
from fedids_common.strategies.custom import wrap_custom_strategy
from fedids_common.strategies.fedadam import FEDADAM
from fedids_common.strategies.fedavgm import FEDAVGM
from fedids_common.strategies.fednova import FEDNOVA
from fedids_common.strategies.fedprox import FEDPROX
from fedids_common.strategies.median import MEDIAN
from fedids_common.strategies.multi_krum import MULTI_KRUM
from fedids_common.strategies.scaffold import SCAFFOLD
from fedids_common.strategies.trimmed_mean import TRIMMED_MEAN

_BUILT_IN = {
    "fedavg": Strategy(plan_fields=()),
    "fedavgm": FEDAVGM,
    "fedadam": FEDADAM,
    "fedprox": FEDPROX,
    "fednova": FEDNOVA,
    "scaffold": SCAFFOLD,
    "ditto": Strategy(plan_fields=("proximal",)),  # FedAvg, and a second model at each site
    "median": MEDIAN,
    "trimmed-mean": TRIMMED_MEAN,
    "multi-krum": MULTI_KRUM,
}
STRATEGIES = PluginRegistry("strategy", "fedids.strategies", _BUILT_IN, wrap_custom_strategy)
