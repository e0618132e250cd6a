"""The pages for cases, verdicts and suppressions."""

from dataclasses import replace
from operator import itemgetter
from typing import Any

from flask import Blueprint, abort, g, redirect, request, url_for
from werkzeug import Response

from fedids_base.errors import FedidsError
from fedids_console.csv_export import export_cases, export_flows
from fedids_console.device_pages import count_devices
from fedids_console.rendering import Page, build_query, get_parameter, render_page
from fedids_console.timeline import build_case_timeline
from fedids_detection.cases import search, suppressions
from fedids_detection.cases.details import get_case_details, read_scopes
from fedids_detection.cases.search import CaseFilter
from fedids_detection.cases.verdict_queue import VerdictRefusedError
from fedids_detection.cases.verdicts import StaleRevisionError, VerdictRequest, record_verdicts
from fedids_detection.fleet.sites import list_sites
from fedids_detection.intel.export import is_sharing_enabled
from fedids_detection.records import EVIDENCE_COLUMNS, get_local_id
from fedids_detection.state.edits import MAX_NAME_LENGTH
from fedids_detection.times import DAY
from fedids_flows.label_rules import parse_time

FINDINGS_PER_PAGE, FLOWS_PER_PAGE, MAX_SCOPES = 10, 20, 200
_FILTER_PARAMETERS = "state", "site", "device", "peer", "since", "until"
_get_flow_key = itemgetter(*EVIDENCE_COLUMNS)
_AUTHOR_COOKIE = "fedids-analyst"

blueprint = Blueprint("cases", __name__)


@blueprint.get("/")
def list_cases(error: str | None = None) -> str:
    try:
        case_filter = _parse_filter()
    except FedidsError as filter_error:
        case_filter, error = CaseFilter(ids=()), str(filter_error)
    all_states, tab = replace(case_filter, state=None), get_parameter("state") or "open"
    counts = search.count_cases(g.store, all_states)
    counts["all"] = sum(counts.values())
    page = Page(counts.get(tab, 0))
    return _render_case_page(
        "cases.html",
        cases=search.list_cases(g.store, case_filter, page.size, page.offset),
        device_counts=None if page.total or g.store.is_fleet else count_devices(g.store),
        tab=tab,
        counts=counts,
        page=page,
        sites=[site.name for site in list_sites(g.store)] if g.store.is_fleet else [],
        is_filtered=all_states != CaseFilter(),
        error=error,
    )


@blueprint.post("/")
def record_selected_verdicts() -> Response | tuple[str, int]:
    selection = [value.rpartition(":") for value in request.form.getlist("case")]
    verdict = request.form.get("verdict", "")
    try:
        if not selection:
            raise FedidsError("No case is selected; select some, and then decide.")
        requests = (_parse_verdict(key, revision, verdict) for key, _, revision in selection)
        record_verdicts(g.store, *requests)
    except FedidsError as error:
        return list_cases(str(error)), _get_status_code(error)
    return _redirect_after_verdict(url_for(".list_cases") + build_query())


@blueprint.get("/cases.csv")
def download_cases() -> Response:
    cases = search.list_cases(g.store, _parse_filter())
    return _send_csv(export_cases(cases, with_site=g.store.is_fleet), "cases.csv")


@blueprint.get("/cases/<case_id>")
def show_case(case_id: str, error: str | None = None) -> str:
    with g.store.snapshot():  # The page must show exactly the revision that its form names.
        details = get_case_details(g.store, case_id)
        finding_page = Page(len(details.case.findings), FINDINGS_PER_PAGE, "findings")
        findings = finding_page.slice(details.case.findings)
        sites = list_sites(g.store, details.case.site) if g.store.is_fleet else []
        scopes = {f.id: read_scopes(g.store, f, MAX_SCOPES + 1) for f in findings}
    finding_id = get_parameter("finding")
    selected = [flow for flow in details.flows if flow["finding"] == finding_id]
    # A flow can be evidence of several findings.
    flows = list({_get_flow_key(flow): flow for flow in selected or details.flows}.values())
    return _render_case_page(
        "case.html",
        details=details,
        case=details.case,
        chart=build_case_timeline(findings, details.flows, details.usual),
        findings=findings,
        finding_page=finding_page,
        scopes=scopes,
        flows=flows,
        is_one_finding=bool(selected),
        flow_page=Page(len(flows), FLOWS_PER_PAGE, "flows"),
        next_case_id=search.find_next_case_id(g.store, _parse_filter(), details.case),
        site=sites[0] if sites else None,
        is_sharing=sites[0].health.shares if sites else is_sharing_enabled(g.store),
        error=error,
    )


@blueprint.post("/cases/<case_id>")
def record_verdict(case_id: str) -> Response | tuple[str, int]:
    """Record the verdict of the button pressed. Other buttons repeat the case's state."""
    form = request.form
    verdict, _, finding_id = form.get("verdict", form.get("state", "")).partition(":")
    verdict_request = replace(
        _parse_verdict(case_id, form.get("revision", ""), verdict),
        finding_id=get_local_id(finding_id) or None,
        share_hosts=" ".join(form.getlist("host")).split() if "share" in form else (),
        withdraw="withdraw" in form,
    )
    try:
        if "share" in form and not verdict_request.shares:
            raise FedidsError("No host is selected; select or enter one, and then share.")
        if "add_note" in form and not verdict_request.note:
            raise FedidsError("The note is empty; write it, and then add it.")
        record_verdicts(g.store, verdict_request)
    except FedidsError as error:
        return show_case(case_id, str(error)), _get_status_code(error)
    url = url_for(".show_case", case_id=case_id)
    return _redirect_after_verdict(f"{url}{build_query()}#verdict")


@blueprint.get("/cases/<case_id>/flows.csv")
def download_flows(case_id: str) -> Response:
    details = get_case_details(g.store, case_id)
    return _send_csv(export_flows(details.flows), f"case-{details.case.id}.csv")


@blueprint.get("/suppressions")
def list_suppressions() -> str:
    page = Page(suppressions.count_suppressions(g.store))
    records = suppressions.list_suppressions(g.store, None, page.size, page.offset)
    return render_page("suppressions.html", suppressions=records, page=page)


@blueprint.post("/suppressions")
def remove_suppression() -> Response:
    suppressions.remove_suppression(g.store, request.form.get("remove", ""))
    if device_id := request.form.get("device", type=int):
        return redirect(url_for("devices.show_device", device_id=device_id), 303)
    return redirect(url_for(".list_suppressions"), 303)


def _render_case_page(template: str, **values: Any) -> str:
    """Render `template` with the list's filter, which every link between cases carries."""
    parameters = {name: value for name in _FILTER_PARAMETERS if (value := get_parameter(name))}
    return render_page(template, filter_parameters=parameters, author=_get_author(), **values)


def _parse_filter() -> CaseFilter:
    try:
        since, until = (
            parse_time(text, is_end=name == "until") if (text := get_parameter(name)) else None
            for name in ("since", "until")
        )
    except ValueError:
        raise FedidsError("That is not a time; put the year first, as in 2024-03-01.") from None
    state = get_parameter("state") or "open"
    return CaseFilter(
        device=get_parameter("device") or None,
        peer=get_parameter("peer") or None,
        site=(g.store.is_fleet and get_parameter("site")) or None,
        since=since,
        until=until,
        state=None if state == "all" else state,
    )


def _parse_verdict(case_id: str, revision: str, verdict: str) -> VerdictRequest:
    if not (revision.isdecimal() and len(revision) < 18):
        abort(400, "The form names no revision of the case; reload the page.")
    note = request.form.get("note", "").replace("\r\n", "\n").strip()
    author = _get_author() or "anonymous"  # The system account is the console's, not the analyst's.
    return VerdictRequest(case_id, verdict, note, author, revision=int(revision))


def _get_author() -> str:
    """Return the account, or else the name that the analyst entered."""
    name = g.account or request.form.get("by", request.cookies.get(_AUTHOR_COOKIE, ""))
    return "".join(filter(str.isprintable, name[:MAX_NAME_LENGTH])).strip()


def _get_status_code(error: FedidsError) -> int:
    return 409 if isinstance(error, StaleRevisionError | VerdictRefusedError) else 400


def _redirect_after_verdict(url: str) -> Response:
    response = redirect(url, 303)
    response.set_cookie(_AUTHOR_COOKIE, _get_author(), 365 * DAY, httponly=True, samesite="Lax")
    return response


def _send_csv(content: str, file_name: str) -> Response:
    response = Response(content, mimetype="text/csv")
    response.headers.set("Content-Disposition", "attachment", filename=file_name)
    return response
