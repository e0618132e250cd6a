"""A hashable description of a network, which can be used without importing torch."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from fedids_common.plan import Plan
from fedids_common.plugins import NETWORKS, SettingValue, select_settings
from fedids_common.tensors import Array


@dataclass(frozen=True)
class Architecture:
    kind: str
    input_width: int
    hidden: tuple[int, ...]
    class_count: int
    dropout: float
    plugin_settings: tuple[tuple[str, SettingValue], ...] = ()
    is_autoencoder: bool = False  # the layers reconstruct the input, and its error gives the logits

    @classmethod
    def from_plan(cls, plan: Plan, input_width: int) -> Self:
        kind, class_count, is_autoencoder = plan.network, len(plan.found.classes), plan.is_anomaly
        if plugin := NETWORKS[kind]:
            settings = tuple(select_settings(plugin, plan.own).items())
            return cls(kind, input_width, (), class_count, 0, settings, is_autoencoder)
        dropout = float(plan.dropout)
        return cls(kind, input_width, plan.hidden, class_count, dropout, (), is_autoencoder)

    @property
    def output_width(self) -> int:
        return self.input_width if self.is_autoencoder else self.class_count

    @property
    def is_plugin(self) -> bool:
        return self.kind not in NETWORKS.built_in

    @property
    def mask_width(self) -> int:
        return sum(self.hidden) if self.dropout and self.kind != "residual" else 0

    def sample_dropout_masks(self, rng: np.random.Generator, row_count: int) -> Array:
        """Return whether dropout keeps each hidden unit of each row, using 16 random bits each."""
        size = row_count * self.mask_width
        bits = rng.bit_generator.random_raw(-(-size // 4)).view(np.uint16)
        masks = bits[:size] >= round(self.dropout * 2**16)
        return np.asarray(masks.reshape(row_count, self.mask_width))
