"""The pages of a server's console, in a browser."""

import re
from contextlib import closing

import pytest
from playwright.sync_api import expect

import fedids
from fedids_base.files import lock_state_directory
from fedids_console.accounts import add_account, revoke_account
from fedids_console.server import serve_console
from fedids_detection.cases import verdict_queue
from fedids_detection.cases.search import CaseFilter, list_cases
from fedids_detection.fleet.federation import Member, ModelList, RunSummary, save_summary
from fedids_detection.records import get_local_id
from fedids_detection.store import SensorStore
from support.cases import ConsoleSession
from support.forwarding import HEALTH, forward_snapshots, read_snapshots

MARKUP = "<img src=x>"


@pytest.fixture
def fleet(tmp_path, demo_state, monkeypatch):
    """The store of a server whose site `clinic` accepts verdicts, and whose `shop` is silent."""
    monkeypatch.setattr(verdict_queue, "DELIVERY_SECONDS", 0)
    with lock_state_directory(tmp_path), closing(SensorStore(tmp_path, create_fleet=True)) as store:
        snapshots = read_snapshots(demo_state)
        forward_snapshots(store, "clinic", snapshots)
        renamed = [snapshot.model_copy(update={"name": MARKUP}) for snapshot in snapshots]
        forward_snapshots(store, "shop", renamed, type(HEALTH)())
        member = Member(is_connected=True, role="trains, shares", model=2, problem="")
        members = dict.fromkeys(("clinic", "shop", "private"), member)
        run = RunSummary(phase="training", round=3, rounds=40, model=2, members=members)
        model = {"reason": "", "created": None, "sites": 3, "evaluated_on": "held_back"}
        models = [
            model | {"model": number, "state": state, "site_scores": {"clinic": scores}}
            for number, state, scores in (
                (2, "current", {"alert_recall": 0.975, "alert_fpr": 0.001}),
                (1, "replaced", {"alert_recall": 0.5}),
            )
        ]
        save_summary(store, run)
        save_summary(store, ModelList(models=models))
        yield store


@pytest.fixture
def session(tmp_path, fleet):
    with serve_console(tmp_path, "0", "", accounts_only=True):
        yield ConsoleSession(add_account(fleet, "Ana"))


def test_federation_lists_faults_first_and_scores_by_site(page):
    page.get_by_role("link", name="1 silent sensor").click()
    expect(page.locator("#overview")).to_contain_text("Round 3 of 40")
    rows = page.get_by_role("region", name="Sites").locator("tbody tr")
    patterns = (
        r"shop\s+Silent",
        r"clinic\s+Watching[\s\S]*97\.5%0\.10%",
        r"private\s+Does not forward",
    )
    expect(rows).to_have_text(list(map(re.compile, patterns)))
    page.get_by_role("link", name="Model 1").click()
    expect(rows.nth(1)).to_contain_text("50.0%")


def test_verdict_waits_for_its_site_under_the_accounts_name(page, tmp_path, camera):
    key = f"{camera['id']}@clinic"
    page.get_by_label("Site").select_option("clinic")
    with page.expect_navigation():
        page.get_by_role("button", name="Filter").click()
    expect(page.locator("[data-row] .site")).to_have_text(3 * ["clinic"])
    page.locator("[data-row]").first.click()
    page.get_by_role("button", name="Infected").first.click()
    expect(page.locator("#pending")).to_contain_text("by Ana waits until clinic connects")
    assert fedids.case(tmp_path, key)["pending"]["verdict"] == "infected"
    page.get_by_role("button", name="Cancel the verdict").click()
    expect(page.get_by_role("heading", name="Your verdict")).to_be_visible()
    page.goto(f"/cases/{camera['id']}@shop")
    expect(page.locator("#verdict")).to_contain_text("shop decides its own cases")
    expect(page.get_by_role("button", name="Infected")).to_have_count(0)


def test_markup_stays_text_and_every_page_fits_a_phone(page, tmp_path):
    case = fedids.cases(tmp_path, site="shop")[0]
    page.set_viewport_size({"width": 360, "height": 740})
    for path in (
        "/",
        f"/cases/{case['id']}",
        "/devices",
        f"/devices/{case['device_id']}",
        "/federation",
    ):
        page.goto(path)
        assert page.evaluate("document.documentElement.scrollWidth") <= 360, path
        assert (MARKUP in page.inner_text("main")) == (path != "/federation")


def test_account_survives_a_restart_until_it_is_revoked(tmp_path, fleet):
    with serve_console(tmp_path, "0", "", accounts_only=True) as origin:
        session = ConsoleSession(link := add_account(fleet, "Ana"))
    with serve_console(tmp_path, origin.rpartition(":")[2], "", accounts_only=True):
        assert "signed in as <bdi>Ana" in session.get("/").text
        assert session.get("/cases.csv").text.count(",clinic,") == 3
        with pytest.raises(fedids.FedidsError, match="Ana exists"):
            add_account(fleet, "Ana")
        revoke_account(fleet, "Ana")
        for path in ("/", "/federation", "/?token=", link.removeprefix(origin)):
            assert session.get(path).status_code == 403
    secret = link.partition("=")[2].encode()
    assert not any(secret in path.read_bytes() for path in tmp_path.glob("fleet.*"))


def test_lost_case_is_decided_at_the_server_although_its_site_accepts_no_verdicts(fleet, session):
    [case, *_] = list_cases(fleet, CaseFilter(site="shop"))
    forward_snapshots(fleet, "shop", [], type(HEALTH)(), lost=[get_local_id(case.id)])
    form = {"verdict": "infected", "revision": case.revision}
    text = session.post(f"/cases/{case.id}", data=form).text
    assert "Found infected" in text
    assert "shop has lost this case" in text
