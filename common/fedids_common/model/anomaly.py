"""The threshold of an autoencoder, from the score histograms of the sites' validation sets.

The threshold is an edge of the histograms' fixed bins, so it equals no row's error.
"""

import numpy as np

from fedids_base.errors import FedidsError
from fedids_common.model import scoring
from fedids_common.tensors import TensorGroups, TensorLayout, Tensors, Weights, compute_softmax

LOG_THRESHOLD = "log_threshold"  # the name of the buffer
MIN_BENIGN_ROWS = 20
# Sites score with this lowest threshold, which the selection can only raise.
MIN_LOG_THRESHOLD = -8.0


def set_log_threshold(buffer_layout: TensorLayout, weights: Weights, value: float) -> Weights:
    """Return `weights` with the log threshold `value`. A classifier's stay as they are."""
    buffers = buffer_layout.unflatten(weights.buffers) | {LOG_THRESHOLD: np.array([value])}
    return weights._replace(buffers=buffer_layout.flatten(buffers))


def calibrate_threshold(counts: TensorGroups, fpr: float) -> tuple[float, TensorGroups]:
    """Return the log threshold for `fpr`, and the sites' `counts` as if scored with it."""
    total = scoring.sum_counts([scoring.make_empty_counts(2), *counts.values()])
    if (row_count := total["confusion"][0].sum()) < MIN_BENIGN_ROWS:
        cause = f"The anomaly threshold needs {MIN_BENIGN_ROWS} benign validation rows"
        raise FedidsError(f"{cause}, got {row_count:.0f}", "add benign rows, or raise holdout.")
    probability = min(scoring.find_alert_threshold(total, fpr), scoring.SCORE_BIN_EDGES[-1])
    shift = float(np.log(probability / (1 - probability)))
    shifted = {name: _subtract_log_odds(site, shift) for name, site in counts.items()}
    return MIN_LOG_THRESHOLD + shift, shifted


def _subtract_log_odds(counts: Tensors, shift: float) -> Tensors:
    """Subtract `shift` from each row's log odds, which saves a second query to the sites."""
    histograms, edges = counts["histograms"][1], scoring.LOG_ODDS_BIN_EDGES
    centres = np.append(edges, 2 * edges[-1] - edges[-2]) - (edges[1] - edges[0]) / 2
    logits = np.outer(np.tile(centres - shift, 2), [0, 1])
    y = np.repeat([0, 1], len(centres))
    return scoring.count_predictions(y, compute_softmax(logits), histograms.ravel())
