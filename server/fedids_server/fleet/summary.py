"""Copying the server's status, models and controllers to the fleet store, for other processes."""

import asyncio
import logging

from fedids_base.errors import FedidsError
from fedids_detection.fleet.federation import (
    Member,
    ModelList,
    ModelSummary,
    RunSummary,
    save_summary,
)
from fedids_detection.intel.feed import save_controllers
from fedids_detection.store import SensorStore
from fedids_server.fleet.service import FleetService
from fedids_server.publishing.registry import ModelRegistry
from fedids_server.sharing.intel_service import IntelService
from fedids_server.status import ServerStatus

log = logging.getLogger(__name__)
INTERVAL_SECONDS = 1
MAX_MODELS = 10


async def store_summaries(
    fleet: FleetService, status: ServerStatus, registry: ModelRegistry, intel: IntelService
) -> None:
    """Store each part whenever it changes, until cancelled."""
    stored_run, stored_models, stored_controllers, last_error = None, None, None, ""
    while True:
        run, controllers = _summarize_run(status), intel.published_controllers
        models = status.model, status.models_published, status.models_withheld, status.rolled_back
        try:
            if run != stored_run:
                await fleet.call(save_summary, run)
                stored_run = run
            if controllers is not stored_controllers:
                entries = [(host.peer, host.sites, host.until) for host in controllers.entries]
                await fleet.call(save_controllers, entries)
                stored_controllers = controllers
            if models != stored_models:
                await fleet.call(_save_models, registry)
                stored_models = models
        except FedidsError as error:
            if str(error) != last_error:
                log.error("The console's Federation page is out of date: %s", error)
            last_error = str(error)
        await asyncio.sleep(INTERVAL_SECONDS)


def _summarize_run(status: ServerStatus) -> RunSummary:
    members = {
        name: Member(
            is_connected=site.connected,
            role=site.role,
            model=site.model_in_use,
            problem=str(site.set_aside or site.problem or site.kept),
        )
        for name, site in status.sites.items()
    }
    progress = {name: getattr(status, name) for name in ("phase", "waiting_for", "round", "rounds")}
    return RunSummary(
        **progress, model=status.model, is_synthetic=status.synthetic, members=members
    )


def _save_models(store: SensorStore, registry: ModelRegistry) -> None:
    models = []
    for index, fields in enumerate(reversed(registry.list_models())):
        if index < MAX_MODELS or fields["state"] == "current":
            site_scores = registry.read_metrics(fields["model"]).get("per_site", {})
            models.append(ModelSummary.model_validate(fields | {"site_scores": site_scores}))
    save_summary(store, ModelList(models=models))
