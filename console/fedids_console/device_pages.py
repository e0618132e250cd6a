"""The pages for devices."""

from flask import Blueprint, abort, g, redirect, request, url_for
from werkzeug import Response

from fedids_base.errors import FedidsError
from fedids_console.rendering import Page, get_parameter, render_page
from fedids_console.timeline import build_device_timeline
from fedids_detection.cases.search import CaseFilter, count_cases, find_device_site, list_cases
from fedids_detection.cases.suppressions import list_suppressions
from fedids_detection.state import edits, queries
from fedids_detection.state.queries import DEVICE_FILTER
from fedids_detection.store import SensorStore

_MAX_ID = 2**63 - 1
_DEVICE_URL = f"/devices/<int(max={_MAX_ID}):device_id>"
_TAB_CONDITIONS = {
    "all": "TRUE",
    "new": "is_new",
    "learning": "is_learning",
    "suspect": "id IN (SELECT device_id FROM cases WHERE state IN ('open', 'infected'))",
}

blueprint = Blueprint("devices", __name__)


def count_devices(store: SensorStore, text: str = "") -> dict[str, int]:
    """Return the number of devices that match `text` in each tab."""
    counts = (f'count(*) FILTER (WHERE {sql}) AS "{tab}"' for tab, sql in _TAB_CONDITIONS.items())
    sql = f"SELECT {', '.join(counts)} FROM devices WHERE :device = '' OR {DEVICE_FILTER}"
    return dict(store.query(sql, {"device": text})[0])


@blueprint.app_template_global()
def get_device_site(device_id: int) -> str | None:
    return find_device_site(g.store, device_id)


@blueprint.get("/devices")
def list_devices() -> str:
    """List the devices with an open case first, then those with a name. A server lists by site."""
    text, tab = get_parameter("device"), get_parameter("state") or "all"
    condition, parameters = CaseFilter(device=text or None).to_sql(g.store)
    if g.store.is_fleet:
        source = f"""(SELECT device_id, max(state IN ('open', 'infected')) AS suspect FROM cases
            WHERE device_id AND {condition} GROUP BY device_id)"""
        sql = f'SELECT count(*) AS "all", coalesce(sum(suspect), 0) AS suspect FROM {source}'
        counts = dict(g.store.query(sql, parameters)[0])
        sql = f"SELECT device_id FROM {source} WHERE suspect OR :tab = 'all' ORDER BY device_id"
    else:
        counts = count_devices(g.store, text)
        sql = f"""SELECT id FROM devices
            WHERE {_TAB_CONDITIONS.get(tab)} AND (:device ISNULL OR {DEVICE_FILTER})
            ORDER BY id NOT IN (SELECT device_id FROM cases WHERE state = 'open'),
                lower(coalesce(name, host_name)) NULLS LAST, length(address), address, id"""
    if tab not in counts:
        abort(404)
    page = Page(counts[tab])
    parameters |= {"tab": tab, "size": page.size, "offset": page.offset}
    with g.store.snapshot():
        rows = [
            (queries.get_device(g.store, key), count_cases(g.store, CaseFilter(device_id=key)))
            for (key,) in g.store.query(f"{sql} LIMIT :size OFFSET :offset", parameters)
        ]
    return render_page("devices.html", rows=rows, tab=tab, counts=counts, page=page)


@blueprint.get(_DEVICE_URL)
def show_device(device_id: int, error: str | None = None) -> str:
    if not (device := queries.get_device(g.store, device_id)):
        abort(404, "There is no such device.")
    try:  # A merge cannot be undone, so the page first shows which device was found.
        merge_source = (
            queries.find_device(g.store, text) if (text := get_parameter("merge")) else None
        )
    except FedidsError as search_error:
        merge_source, error = None, str(search_error)
    case_filter = CaseFilter(device_id=device_id)
    conversations = queries.list_conversations(g.store, device_id)
    page = Page(sum(count_cases(g.store, case_filter).values()))
    usual = [conversation for conversation in conversations if conversation.is_usual]
    return render_page(
        "device.html",
        device=device,
        chart=build_device_timeline(usual, device.last_seen),
        unusual=[conversation for conversation in conversations if not conversation.is_usual],
        cases=list_cases(g.store, case_filter, page.size, page.offset),
        page=page,
        suppressions=list_suppressions(g.store, device_id),
        merge_source=merge_source,
        error=error,
    )


@blueprint.post(_DEVICE_URL)
def edit_device(device_id: int) -> Response | tuple[str, int]:
    try:
        if "forget" in request.form:
            edits.forget_device(g.store, device_id)
            return redirect(url_for(".list_devices"), 303)
        if "merge" in request.form:
            if not 0 < (source_id := request.form.get("merge", 0, type=int)) <= _MAX_ID:
                abort(400, "The form names no device to merge; reload the page.")
            edits.merge_devices(g.store, source_id, device_id)
        else:
            edits.name_device(g.store, device_id, request.form.get("name", ""))
    except FedidsError as error:
        return show_device(device_id, str(error)), 400
    return redirect(url_for(".show_device", device_id=device_id), 303)
