"""The page for a sensor's health and intel, and the page for a server's run, models and sites."""

from typing import get_args

from flask import Blueprint, g, request

from fedids_console.device_pages import count_devices
from fedids_console.rendering import Page, get_parameter, render_page
from fedids_console.status import Level, get_site_status, is_unlocked
from fedids_detection.cases.model_report import build_model_report
from fedids_detection.fleet.federation import ModelList, RunSummary, read_summary
from fedids_detection.fleet.sites import count_site_cases, list_sites
from fedids_detection.intel.feed import IntelFeed

sensor_blueprint = Blueprint("sensor", __name__)
federation_blueprint = Blueprint("federation", __name__)


@sensor_blueprint.get("/sensor")
def show_sensor() -> str:
    feed = IntelFeed.load(g.store)
    page = Page(len(feed.controllers))
    return render_page(
        "sensor.html",
        device_counts=count_devices(g.store),
        controllers=page.slice(sorted(feed.controllers.items())),
        page=page,
        report=build_model_report(g.store),
        sightings=feed.common,
    )


@federation_blueprint.get("/federation")
def show_federation() -> str:
    """List the sites with a fault first, and then those with open or infected cases."""
    run, models = read_summary(g.store, RunSummary), read_summary(g.store, ModelList).models
    records, case_counts = {s.name: s for s in list_sites(g.store)}, count_site_cases(g.store)
    text = get_parameter("site").casefold()
    statuses = {
        name: get_site_status(member, records.get(name))
        for name, member in run.members.items()
        if text in name.casefold()
    }

    def get_sort_key(name: str) -> tuple[int, bool, str]:
        is_calm = not {(name, "open"), (name, "infected")} & case_counts.keys()
        return get_args(Level).index(statuses[name].level), is_calm, name

    page, number = Page(len(statuses)), request.args.get("model", run.model, type=int)
    return render_page(
        "federation.html",
        run=run,
        is_running=not is_unlocked(g.store.path.parent),
        models=models,
        selected=next((model for model in models if model.model == number), None),
        names=page.slice(sorted(statuses, key=get_sort_key)),
        statuses=statuses,
        records=records,
        case_counts=case_counts,
        page=page,
    )
