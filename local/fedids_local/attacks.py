"""Simulated data poisoning and model poisoning, for measuring the robustness of a federation."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, Self

import polars as pl
from pydantic import Field, model_validator

from fedids_base.errors import FedidsError, get_choice
from fedids_client.postprocessing import Payload, PendingUpdate, Postprocessor
from fedids_common.model.scoring import Metrics
from fedids_common.plan import Name, Plan, Settings
from fedids_flows.schema import BENIGN, MALICIOUS
from fedids_proto.v1 import federation_pb2 as pb
from fedids_server.run.run import RunMetrics

type Evaluator = Callable[[pl.DataFrame], Metrics]


class Attack(Settings):
    """One item of the option `attacks`, whose fields docs/simulation.md explains."""

    kind: Literal["flip-labels", "scale-update", "backdoor"]
    sites: Annotated[int, Field(ge=0)] | tuple[Name, ...] = 1
    scale: Annotated[float, Field(ge=-1e6, le=1e6)] = 1
    inflate_row_count: bool = False
    trigger: dict[Name, int | float | str] = Field(default={"id.resp_p": 31337}, min_length=1)
    poisoned_rows: Annotated[int, Field(ge=1)] = 100

    @model_validator(mode="before")
    @classmethod
    def _apply_defaults(cls, value: Any) -> Any:
        """Accept a kind as the whole `value`, and let `scale-update` reverse the update."""
        value = {"kind": value} if isinstance(value, str) else value
        if not isinstance(value, dict):
            return value
        for name in value:
            get_choice("attack field", name, cls.model_fields)
        match value:
            case {"trigger": {"id": dict(nested), **others}}:  # TOML nests an unquoted id.resp_p
                value = value | {"trigger": {f"id.{k}": v for k, v in nested.items()} | others}
        return {"scale": -10} | value if value.get("kind") == "scale-update" else value

    @model_validator(mode="after")
    def _reject_unused_fields(self) -> Self:
        changed = self.model_dump(include={"trigger", "poisoned_rows"}, exclude_defaults=True)
        if changed and self.kind != "backdoor":
            raise FedidsError(f"Only a backdoor uses {min(changed)}, got kind={self.kind!r}.")
        return self

    def __hash__(self) -> int:
        return hash(self.model_dump_json())

    def poison_flows(self, flows: pl.DataFrame, pooled: pl.DataFrame) -> pl.DataFrame:
        """Return the attacker's copy of `flows`. The attacks that it lacks come from `pooled`."""
        if self.kind == "scale-update":
            return flows
        sources = pl.concat([flows, pooled])
        if self.kind == "backdoor":
            poison = self.apply_trigger(sources)[: self.poisoned_rows]
            labels = {"label": pl.lit(BENIGN), "family": pl.lit(None, pl.String)}
            return pl.concat([flows, poison.with_columns(**labels)])
        family = pl.lit(sources["family"].drop_nulls().first(), pl.String)
        return flows.with_columns(
            pl.col("label").replace({BENIGN: MALICIOUS, MALICIOUS: BENIGN}),
            family=pl.when(pl.col("label") == BENIGN).then(family),
        )

    def apply_trigger(self, flows: pl.DataFrame) -> pl.DataFrame:
        """Return the malicious rows of `flows`, with the column values of `trigger`."""
        try:
            values = [
                pl.lit(v).cast(flows[name].dtype).alias(name) for name, v in self.trigger.items()
            ]
            return flows.filter(label=MALICIOUS).with_columns(values)
        except pl.exceptions.PolarsError:
            remedy = f"set values of the columns {', '.join(flows.columns[:12])} and so on."
            raise FedidsError(f"The trigger {self.trigger} does not fit the data", remedy) from None

    def compute_success_rate(self, evaluate: Evaluator, test: pl.DataFrame) -> float | None:
        """Return the share of triggered attacks called benign, or else the error rate on `test`."""
        flows = self.apply_trigger(test) if self.kind == "backdoor" else test
        if flows.is_empty() or not (metrics := evaluate(flows)):
            return None
        called_benign = sum(row[0] for row in metrics["confusion_matrix"]) / metrics["rows"]
        return called_benign if self.kind == "backdoor" else 1 - metrics["accuracy"]


@dataclass(frozen=True)
class UpdatePoisoning(Postprocessor):
    """An attacker's first postprocessor, so its update is still clipped, compressed and masked."""

    attack: Attack

    def process_update(self, pending: PendingUpdate) -> None:
        if self.attack.scale != 1:
            start = pending.context.parameters
            scaled = start + self.attack.scale * (pending.update.parameters - start)
            pending.update = replace(pending.update, parameters=scaled)

    def process_payload(self, payload: Payload, task: pb.Task, plan: Plan) -> None:
        if self.attack.inflate_row_count and task.HasField("train"):
            payload.reply.rows = plan.max_rows


def assign_attackers(attacks: Sequence[Attack], site_names: Sequence[str]) -> dict[str, Attack]:
    """Map each attacker to its attack. A count takes the first sites that have no other attack."""
    attackers: dict[str, Attack] = {}
    for attack in sorted(attacks, key=lambda attack: isinstance(attack.sites, int)):
        honest, sites = [name for name in site_names if name not in attackers], attack.sites
        if sites > len(honest) if isinstance(sites, int) else set(sites) - set(honest):
            cause = f"The {attack.kind} attack has sites={sites}"
            raise FedidsError(f"{cause}, but the sites without an attack are {honest!s:.200}.")
        attackers |= dict.fromkeys(honest[:sites] if isinstance(sites, int) else sites, attack)
    return attackers


def report_attacks(
    attacks: Sequence[Attack],
    attackers: Mapping[str, Attack],
    evaluate: Evaluator,
    test: pl.DataFrame,
) -> RunMetrics:
    """Return the metrics `attacks` and `attack_success_rate`, which is the highest of the rates."""
    rates = [attack.compute_success_rate(evaluate, test) for attack in attacks]
    reports = [
        {
            "kind": attack.kind,
            "sites": [n for n in attackers if attackers[n] is attack],
            "success_rate": rate,
        }
        for attack, rate in zip(attacks, rates, strict=True)
    ]
    highest = max((rate for rate in rates if rate is not None), default=None)
    return {"attacks": reports, "attack_success_rate": highest} if attacks else {}
