"""Federated IoT malware detection."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fedids_base.errors import FedidsError

if TYPE_CHECKING:
    from fedids.api.callbacks import MLflowCallback, TensorBoardCallback
    from fedids.api.classifier import FederatedClassifier
    from fedids.api.detection import (
        case,
        cases,
        detect,
        device,
        devices,
        forget_device,
        merge_devices,
        name_device,
        remove_suppression,
        suppressions,
        verdict,
    )
    from fedids.api.detector import Detector, load_flows, load_model
    from fedids.api.operations import backup, blocklist
    from fedids.api.study import Results, study
    from fedids.api.training import train
    from fedids_common.strategies.base import Global, Local, Nudge, Round, Strategy, Trained

__all__ = [
    "Detector",
    "FederatedClassifier",
    "FedidsError",
    "Global",
    "Local",
    "MLflowCallback",
    "Nudge",
    "Results",
    "Round",
    "Strategy",
    "TensorBoardCallback",
    "Trained",
    "backup",
    "blocklist",
    "case",
    "cases",
    "detect",
    "device",
    "devices",
    "forget_device",
    "load_flows",
    "load_model",
    "merge_devices",
    "name_device",
    "remove_suppression",
    "study",
    "suppressions",
    "train",
    "verdict",
]

_LAZY_EXPORTS = {
    "fedids.api.detector": "Detector load_flows load_model",
    "fedids.api.training": "train",
    "fedids.api.classifier": "FederatedClassifier",
    "fedids.api.callbacks": "MLflowCallback TensorBoardCallback",
    "fedids.api.detection": "case cases detect verdict suppressions remove_suppression "
    "device devices name_device merge_devices forget_device",
    "fedids.api.operations": "backup blocklist",
    "fedids.api.study": "Results study",
    "fedids_common.strategies.base": "Global Local Nudge Round Strategy Trained",
}


def __getattr__(name: str) -> Any:
    """Import `name` on first use, so that the command line starts quickly."""
    for module, names in _LAZY_EXPORTS.items():
        if name in names.split():
            return getattr(import_module(module), name)
    raise AttributeError(f"module 'fedids' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
