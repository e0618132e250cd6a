"""Operations on a model's named tensors, for personalisation and for continued training."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from fedids_base.errors import FedidsError
from fedids_common.model.anomaly import LOG_THRESHOLD
from fedids_common.tensors import TensorGroups, Tensors, Weights


def list_tensors(groups: TensorGroups) -> Tensors:
    return groups["parameters"] | groups["buffers"]


def select_tensors(tensors: Tensors, patterns: Sequence[str]) -> Tensors:
    """Return the `tensors` whose names, as a plug-in network spells them, match `patterns`."""
    return {
        name: array
        for name, array in tensors.items()
        if any(fnmatchcase(_remove_wrapper_prefixes(name), pattern) for pattern in patterns)
    }


def replace_tensors(groups: TensorGroups, tensors: Tensors) -> TensorGroups:
    """Return `groups` with the values of `tensors` for the parameters and buffers of that name."""
    # The server sets an autoencoder's threshold, for every site's model.
    tensors = {name: array for name, array in tensors.items() if name != LOG_THRESHOLD}
    return groups | {
        group: {name: tensors.get(name, a).astype(a.dtype) for name, a in groups[group].items()}
        for group in Weights._fields
    }


def validate_patterns(tensors: Tensors, patterns: Sequence[str]) -> None:
    for pattern in patterns:
        if not select_tensors(tensors, [pattern]):
            names = ", ".join(_remove_wrapper_prefixes(name) for name in tensors)
            cause = f"The local_parameters pattern {pattern!r} matches no tensor of the network"
            raise FedidsError(cause, f"choose from {names}.")


def validate_shapes(model_groups: TensorGroups, network_groups: TensorGroups) -> None:
    """Raise unless the weights of a model file fit the network that continues to train them."""
    actual, expected = (
        {name: array.shape for name, array in list_tensors(groups).items()}
        for groups in (model_groups, network_groups)
    )
    for name, _ in sorted(actual.items() ^ expected.items()):
        shapes = f"{actual.get(name)} in the model, and {expected.get(name)} in the network"
        raise FedidsError(f"{name} has the shape {shapes}", "pass the model's own network.")


def _remove_wrapper_prefixes(name: str) -> str:
    return name.removeprefix("layers.").removeprefix("own.")
