"""FedAvgM (Hsu, Qi and Brown, 2019): server-side momentum, applied to FedAvg's step."""

from fedids_common.strategies.base import Global, Round, Strategy


def apply_momentum(model: Global, this: Round) -> Global:
    step = model.parameters - this.average
    velocity = this.plan.aggregation.server_momentum * model.private.get("velocity", 0) + step
    rate = this.plan.aggregation.server_rate or 1.0
    return Global(model.parameters - rate * velocity, private={"velocity": velocity})


FEDAVGM = Strategy(advance=apply_momentum, plan_fields=("server_momentum", "server_rate"))
