"""FedProx (Li et al., 2020): adds mu / 2 * |w - global w|^2 to each site's loss."""

from fedids_common.plan import Plan
from fedids_common.strategies.base import Global, Nudge, Strategy
from fedids_common.tensors import Tensors


def add_proximal_term(plan: Plan, model: Global, kept: Tensors) -> Nudge:
    mu = plan.aggregation.proximal
    return Nudge(pull=mu, offset=-mu * model.parameters)


FEDPROX = Strategy(before=add_proximal_term, plan_fields=("proximal",))
