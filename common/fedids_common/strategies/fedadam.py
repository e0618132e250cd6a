"""FedAdam (Reddi et al., 2021): Adam on the server, with FedAvg's step as the gradient."""

import numpy as np

from fedids_common.strategies.base import Global, Round, Strategy

RATE = 0.01
BETA_2 = 0.99
TAU = 0.001


def apply_adam(model: Global, this: Round) -> Global:
    step, beta_1 = this.average - model.parameters, this.plan.aggregation.server_momentum
    first = beta_1 * model.private.get("first", 0) + (1 - beta_1) * step
    second = BETA_2 * model.private.get("second", TAU**2) + (1 - BETA_2) * step**2
    delta = (this.plan.aggregation.server_rate or RATE) * first / (np.sqrt(second) + TAU)
    return Global(model.parameters + delta, private={"first": first, "second": second})


FEDADAM = Strategy(advance=apply_adam, plan_fields=("server_momentum", "server_rate"))
