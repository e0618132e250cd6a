"""`fedids.train`. Slow imports are deferred, so that the fork server starts during them."""

from __future__ import annotations  # keeps inspect.signature from resolving deferred names

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

from fedids_base.errors import FedidsError
from fedids_local.transports import open_launcher
from fedids_local.transports.dask_client import connect_to_dask

if TYPE_CHECKING:
    from torch import Tensor, nn
    from torch.optim import Optimizer

    from fedids.api.callbacks import Callback
    from fedids.api.detector import Detector
    from fedids.api.inputs import Data, Paths
    from fedids_common.features.columns import Features
    from fedids_common.strategies.base import Strategy
    from fedids_server.status import RoundRecord

    # It takes the round count, is open during training, and yields a callback for each round.
    type Progress = Callable[[int], AbstractContextManager[Callable[[RoundRecord], None]]]

log = logging.getLogger(__name__)


def train(
    data: Data | None,
    *,
    preset: str = "default",
    strategy: str | Strategy | None = None,
    network: str | Callable[..., nn.Module] | None = None,
    features: str | Features | None = None,
    optimiser: str | Callable[..., Optimizer] | None = None,
    loss: str | Callable[..., Tensor] | None = None,
    test: Data | None = None,
    partition_by: str | None = None,
    columns: Mapping[str, str] | None = None,
    clean: str | Sequence[str] | None = None,
    known_bad: Paths | None = None,
    transport: str = "inprocess",
    scheduler: str | None = None,
    device: str = "auto",
    engine: str = "auto",
    metrics: str | None = None,
    callbacks: Sequence[Callback | Callable[[RoundRecord], object]] = (),
    on_round: Callable[[RoundRecord], object] = lambda _: None,
    progress: Progress = lambda _: nullcontext(lambda _: None),
    **options: Any,
) -> Detector:
    """Train and test a detector on `data`, or on synthetic traffic if `data` is None.

    `options` are `clients`, `partition`, `alpha`, `split_seed`, any field of the plan (such as
    `rounds`, `fraction`, `task` or `seed`), and the settings of the plug-ins in use.
    """
    if scheduler and transport != "dask":
        raise FedidsError(f"--transport {transport} uses no scheduler", "pass --transport dask.")
    cluster = connect_to_dask(scheduler) if transport == "dask" else nullcontext()
    with open_launcher(transport) as launcher, cluster as dask_client:
        from fedids.api.callbacks import open_callbacks, split_callbacks
        from fedids.api.detector import Detector
        from fedids.api.loading import load_training_data, record_text_labels
        from fedids_common.planning.survey import resolve_plan_from_flows
        from fedids_common.training.compute import ComputeConfig
        from fedids_local.training import LocalFederation

        trackers, functions = split_callbacks(callbacks)
        plugins = {"strategy": strategy, "network": network, "features": features}
        for kind, plugin in (plugins | {"optimiser": optimiser, "loss": loss}).items():
            if transport == "docker" and not isinstance(plugin, str | None):
                cause = f"With transport='docker', {kind} must be a name, not an object."
                raise FedidsError(cause, "install the plug-in in the image.")
            options[kind] = plugin
        options["preset"] = preset
        loaded = load_training_data(
            data, test, partition_by, columns, clean, known_bad, options, reads_conversations=True
        )
        plan, config = loaded.resolve_options(options)
        compute = ComputeConfig(device, engine)
        federation = LocalFederation(plan, config, compute, launcher, metrics, dask_client)
        dataset = federation.prepare_dataset(loaded.logs, loaded.test)
        dataset = dataset.with_conversations(loaded.conversations)
        log.info("Training on %s (%s), over %s.", dataset, config.partition, transport)
        resolved = resolve_plan_from_flows(plan, dataset.train)
        resolved = resolved.with_overrides(has_conversations=bool(dataset.conversations))
        tracking = open_callbacks(trackers, preset, config.adapt_plan(plan), config)
        with tracking as log_scores, progress(resolved.rounds_to_train) as show_round:

            def report_round(record: RoundRecord) -> None:
                # A private run reports no loss, which its records give as 0.
                log_scores(record.round, {"loss": record.loss or None, **(record.metrics or {})})
                for function in (show_round, on_round, *functions):
                    function(record)

            output = federation.run(dataset, report_round)
            log_scores(plan.rounds, output.metrics, "final/")
    model = record_text_labels(output.model, data)
    site_detectors = {
        name: Detector(own.with_tensors({}, **model.header.provenance))
        for name, own in output.site_models.items()
    }
    return Detector(model, dict(output.metrics), site_detectors)
