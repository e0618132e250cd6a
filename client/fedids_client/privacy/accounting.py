"""Privacy accounting: the ledger of a site's budget, and noise calibration with Opacus."""

import hashlib
import logging
import warnings
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_json

from fedids_base.errors import FedidsError
from fedids_base.files import write_atomically
from fedids_common.plan import DatasetMetadata, Plan
from fedids_common.storage.bundle import BundleFormat

FORMAT = BundleFormat("privacy ledger", 2)
_RESOLVED_SETTINGS = {"features", "novelty", "stand_ins", *DatasetMetadata.model_fields}
# Stored keys hash these settings, in this order. Any other is hashed only if it is not at its
# default, so that a release with a new setting still finds a run's account and charges it once.
_BASE_SETTINGS = (
    "preset seed task grouping table_features network hidden dropout alert_fpr max_rows round_rows "
    "holdout epochs batch_size optimiser learning_rate decay momentum keep_optimiser balance "
    "epsilon delta rounds fraction strategy server_rate server_momentum proximal hostile smoothing "
    "update_limit"
)
COUNT_RELEASES = 2  # a run's class counts and its one confusion matrix
_COUNT_FRACTION = 1 / 3  # of epsilon, if spent alone; under composition it costs training far less
_ORDERS = [1.25, 1.5, 1.75, *range(2, 16), 20, 24, 32, 48, 64, 128, 256, 512]

Release = tuple[float, float, int]  # noise multiplier, sample rate, step count


def compute_account_key(run_id: str, plan: Plan) -> str:
    """Hash `run_id` and the settings of `plan` that stay constant from the survey onward."""
    values, changed = plan.to_flat_dict(), plan.to_flat_dict(exclude_defaults=True)
    settings = {name: values[name] for name in _BASE_SETTINGS.split()}
    settings |= {name: changed[name] for name in sorted(changed.keys() - _RESOLVED_SETTINGS)}
    return hashlib.sha256(f"{run_id} ".encode() + to_json(settings)).hexdigest()


class PrivacyAccount(BaseModel):
    """One run's noise parameters and remaining releases. The field names are stored."""

    key: str
    classes: dict[str, int]  # noisy row counts, the only size information that the run uses
    keep: dict[str, float] = {}  # the Poisson sampling rate of each class
    count_noise: float
    multiplier: float
    sample_rate: float
    steps: int
    rounds_left: int
    evaluated: bool = False

    def can_resume(self, plan: Plan) -> bool:
        """Return False for a version 1 account (no `keep`) whose sample may have hit `max_rows`."""
        max_training_rows = plan.max_rows * (1 - plan.holdout)
        return bool(self.keep) or sum(self.classes.values()) < 0.9 * max_training_rows


class PrivacyLedger:
    """The budget that a site has spent, stored so that a restart cannot reset it."""

    def __init__(self, path: Path | None, max_epsilon: float | None) -> None:
        self._path, self.max_epsilon = path, max_epsilon
        self.spent_epsilon = 0.0  # the sum of every run's whole budget
        self.account: PrivacyAccount | None = None
        if path and path.exists():
            header, _ = FORMAT.unpack(path.read_bytes(), path)
            self.spent_epsilon = header["spent"]
            self.account = PrivacyAccount.model_validate(header["account"])

    def check_budget(self, epsilon: float | None) -> None:
        """Raise unless `max_epsilon` allows a new run that spends `epsilon`."""
        if self.max_epsilon is None:
            return
        if epsilon is None:
            raise FedidsError("The site takes part only in runs with --epsilon.")
        if self.spent_epsilon + epsilon > self.max_epsilon:
            raise FedidsError(f"--epsilon {epsilon:g} would take the site past its --max-epsilon.")

    def open_account(self, account: PrivacyAccount, epsilon: float) -> None:
        self.account, self.spent_epsilon = account, self.spent_epsilon + epsilon
        self.save()

    def save(self) -> None:
        """Write the ledger. Call this before a release, so that a crash cannot refund it."""
        if self._path and self.account:
            header = {"spent": self.spent_epsilon, "account": self.account.model_dump()}
            write_atomically(self._path, FORMAT.pack(header, {}), private=True)


@cache
def _import_accountant() -> Any:
    """Import Opacus on first use, because it is slow and most sites never need it."""
    # Opacus calls basicConfig on import, which would make the caller's later call a no-op.
    logging.root.addHandler(placeholder := logging.NullHandler())
    try:
        from opacus.accountants import RDPAccountant
    finally:
        logging.root.removeHandler(placeholder)
    return RDPAccountant


def compute_epsilon(releases: list[Release], delta: float) -> float:
    accountant = _import_accountant()()
    accountant.history = releases
    with warnings.catch_warnings(action="ignore"):  # that other orders might give a tighter bound
        return float(accountant.get_epsilon(delta, _ORDERS))


def calibrate_count_noise(epsilon: float, delta: float) -> float:
    return _find_min_noise((), 1.0, COUNT_RELEASES, epsilon * _COUNT_FRACTION, delta)


def calibrate_training_noise(epsilon: float, delta: float, sample_rate: float, steps: int) -> float:
    count_releases = calibrate_count_noise(epsilon, delta), 1.0, COUNT_RELEASES
    return _find_min_noise((count_releases,), sample_rate, steps, epsilon, delta)


@lru_cache(maxsize=64)
def _find_min_noise(
    releases: tuple[Release, ...], sample_rate: float, steps: int, epsilon: float, delta: float
) -> float:
    """Bisect for the noise multiplier at which `releases` and `steps` more spend `epsilon`."""
    low, high = 0.1, 1e6
    while high / low > 1.005:
        middle = (low * high) ** 0.5
        is_enough = compute_epsilon([*releases, (middle, sample_rate, steps)], delta) <= epsilon
        low, high = (low, middle) if is_enough else (middle, high)
    return high
