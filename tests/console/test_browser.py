import csv
import json
import subprocess
import time
from contextlib import closing
from dataclasses import asdict

import pytest
from playwright.sync_api import expect

import fedids
from fedids_base.files import lock_state_directory
from fedids_common.intel import BLOOM_CELL_COUNT, PrevalenceFilter
from fedids_console.server import serve_console
from fedids_detection.health import read_health
from fedids_detection.intel.export import set_sharing_enabled
from fedids_detection.intel.feed import save_controllers, save_sightings
from fedids_detection.times import DAY
from support.cases import add_finding_peer, detect_with_state
from support.monitoring import FEDIDS
from support.traffic import (
    ANSWERED,
    DEVICE,
    START,
    format_zeek_log,
    get_host_address,
    make_flows,
    make_name_records,
)

CONTROLLER = "203.0.113.66"
expect.set_options(timeout=30_000)


@pytest.fixture
def case_page(page, camera):
    page.goto(f"/cases/{camera['id']}")
    return page


def press_keys(page, *keys):
    page.wait_for_load_state()
    for key in keys:
        page.keyboard.press(key)


def click_button(page, name, container="#verdict"):
    with page.expect_navigation():
        page.locator(container).get_by_role("button", name=name, exact=True).first.click()


def read_verdicts(state, case):
    return [(v["verdict"], v["note"], v["by"]) for v in fedids.case(state, case["id"])["verdicts"]]


def read_download(page, link_name):
    with page.expect_download() as download:
        page.get_by_role("link", name=link_name).click()
    return list(csv.DictReader(download.value.path().read_text().splitlines()))


def detect_scan(state, host_name="newcomer", device=DEVICE):
    now = time.time() - START
    lease = make_name_records(1, host_name, start=now, log="dhcp", mac="24:0a:c4:11:22:33")
    scan = make_flows(60, 2323, peer=get_host_address, start=now + 1, device=device)
    return detect_with_state(state, scan, name_records=lease)[0]["case"]


def test_case_is_decided_and_undone_by_keyboard(page, state, camera):
    assert "token" not in page.url
    press_keys(page, "j", "j", "k", "Enter")
    expect(page.locator("h1")).to_contain_text("Lobby camera")
    page.get_by_label("Note").fill("It is in the\nhall")
    page.get_by_label("Decided by").fill("night shift")
    press_keys(page, "Enter", "Escape", "h", "i", "Enter")
    expect(page.locator("#verdict h2")).to_have_text("Found infected")
    press_keys(page, "u", "Enter")
    expect(page.locator(".record")).to_contain_text("night shift reopened it")
    press_keys(page, "h", "Enter")
    expect(page.locator("#verdict h2")).to_have_text("Found harmless")
    press_keys(page, "n")
    expect(page.locator("h1")).to_contain_text("plug-kitchen")
    assert read_verdicts(state, camera) == [
        ("infected", "It is in the\nhall", "night shift"),
        ("open", "", "night shift"),
        ("harmless", "", "night shift"),
    ]


def test_share_and_undo_are_recorded_with_the_analysts_name(page, state, store, camera):
    set_sharing_enabled(store, True)
    fedids.verdict(state, camera["id"], "infected")
    page.goto(f"/cases/{camera['id']}")
    expect(page.locator("#sharing li")).to_have_text([CONTROLLER])
    assert fedids.case(state, camera["id"])["shared"] == []
    page.get_by_label("Decided by").fill("day shift")
    click_button(page, "Share", "#sharing")
    expect(page.locator(".record")).to_contain_text(f"day shift shared {CONTROLLER}")
    assert fedids.case(state, camera["id"])["shared"] == [CONTROLLER]
    click_button(page, "Undo")
    expect(page.locator(".record")).to_contain_text("day shift reopened it and withdrew")
    assert fedids.case(state, camera["id"])["shared"] == []


def test_one_finding_is_decided_and_its_suppression_removed(case_page, state):
    click_button(case_page, "Harmless", "#findings")
    expect(case_page.locator(".record")).to_contain_text("anonymous found finding 1 harmless")
    click_button(case_page, "Infected")
    click_button(case_page, "Cleaned")
    badges = case_page.locator(".finding .badge:not(.plain)")
    expect(badges).to_have_text(["Harmless", "Cleaned", "Cleaned"])
    case_page.goto("/suppressions")
    expect(case_page.locator(".suppressions li").first).to_contain_text("203.0.113.0/24 tcp/6667")
    click_button(case_page, "Remove", "main")
    assert [entry["device"] for entry in fedids.suppressions(state)] == ["192.168.1.26"]


def test_harmless_is_refused_for_a_peer_that_joined_unseen(case_page, state, camera):
    add_finding_peer(state, camera["findings"][0]["id"], "198.51.100.99")
    click_button(case_page, "Harmless")
    expect(case_page.locator(".error")).to_contain_text("finding 1 gained 198.51.100.99")
    assert read_verdicts(state, camera) == []


def test_second_of_two_verdicts_is_refused_and_shows_the_first(case_page, state, camera):
    other_page = case_page.context.new_page()
    other_page.goto(case_page.url)
    other_page.get_by_label("Decided by").fill("day shift")
    click_button(other_page, "Infected")
    case_page.get_by_label("Note").fill("my note")
    click_button(case_page, "Harmless")
    expect(case_page.locator(".error")).to_contain_text("day shift found it infected")
    expect(case_page.get_by_label("Note")).to_have_value("my note")
    assert read_verdicts(state, camera) == [("infected", "", "day shift")]


def test_double_submission_is_one_verdict(case_page, state, camera):
    case_page.get_by_label("Note").fill("my note")
    case_page.evaluate(
        """() => fetch(document.forms.decision.action, {method: "POST", body:
            new FormData(document.forms.decision, document.querySelector("[data-key=i]"))})"""
    )
    click_button(case_page, "Infected")
    expect(case_page.locator(".error")).to_have_count(0)
    assert read_verdicts(state, camera) == [("infected", "my note", "anonymous")]


def test_note_survives_paging_until_it_is_saved(case_page):
    case_page.get_by_label("Note").fill("half typed")
    with case_page.expect_navigation():
        case_page.locator("#flows a[rel=next]").click()
    expect(case_page.get_by_label("Note")).to_have_value("half typed")
    click_button(case_page, "Add note")
    expect(case_page.locator(".record")).to_contain_text("added a note")
    expect(case_page.get_by_label("Note")).to_have_value("")


def test_skip_and_next_case_stay_within_the_filter(page):
    page.goto(f"/?peer={CONTROLLER}")
    page.get_by_text("Lobby camera").click()
    page.get_by_role("link", name="Skip", exact=True).click()
    expect(page.locator("h1")).to_contain_text("Video recorder")
    click_button(page, "Harmless")
    page.get_by_role("link", name="Next case").click()
    expect(page.locator("h1")).to_contain_text("Lobby camera")


def test_selected_cases_get_one_verdict(page, state):
    page.get_by_role("checkbox").nth(1).check()
    page.get_by_role("checkbox").nth(2).check()
    with page.expect_response(lambda response: response.request.resource_type == "fetch"):
        page.get_by_label("Note").fill("One campaign.")
    click_button(page, "Infected", "#selection")
    expect(page.locator("[data-row]")).to_have_count(1)
    verdicts = [read_verdicts(state, case) for case in fedids.cases(state, status="infected")]
    assert verdicts == [[("infected", "One campaign.", "anonymous")]] * 2


def test_search_takes_any_case_partial_address_dashed_mac_and_case_id(page, state, camera):
    fedids.name_device(state, camera["device_id"], "Écran")
    dashed_mac = camera["mac"].replace(":", "-").upper()
    for text in ("écran", "168.1.20", dashed_mac, camera["id"]):
        page.get_by_label("Device").fill(text)
        click_button(page, "Filter", "main")
        expect(page.locator("[data-row] strong")).to_have_text(["Écran"])


def test_until_compares_with_flows(page, state):
    """The scan starts on 14 November, and its case opens after midnight."""
    detect_with_state(state, make_flows(60, 2323, peer=get_host_address, start=-10))
    page.get_by_label("Until").fill("2023-11-14")
    click_button(page, "Filter", "main")
    expect(page.locator("[data-row] strong")).to_have_text([DEVICE])


def test_filtered_cases_and_flows_download_as_csv(page):
    page.goto(f"/?peer={CONTROLLER}")
    names = [row["name"] for row in read_download(page, "Download CSV")]
    assert names == ["Lobby camera", "Video recorder"]
    page.get_by_text("Video recorder").click()
    flows = read_download(page, "Download CSV")
    assert len({flow["uid"] for flow in flows if flow["ts"].endswith("+0000")}) == len(flows) > 0


def test_devices_are_merged_after_confirmation(page, state, camera):
    page.goto(f"/devices/{camera['device_id']}")
    page.get_by_label("Other device").fill("recorder")
    click_button(page, "Find", "#merge")
    assert len(fedids.devices(state)) == 8
    click_button(page, "Merge", "#merge")
    expect(page.locator("#cases [data-row]")).to_have_count(2)
    assert len(fedids.devices(state)) == 7


def test_new_case_appears_without_disturbing_input(page, state):
    page.get_by_label("Peer").fill("half typed")
    press_keys(page, "Escape", "j")
    detect_scan(state)
    expect(page.locator("[data-row]").first).to_contain_text("newcomer")
    expect(page.locator("[data-row]:focus")).to_contain_text("Lobby camera")
    expect(page.get_by_label("Peer")).to_have_value("half typed")
    expect(page).to_have_title("(4) Cases · fedids")


def test_device_page_in_a_background_tab_shows_a_new_case(page, state):
    device = fedids.device(state, "door-lock")
    page.goto(f"/devices/{device['id']}")
    page.evaluate("Object.defineProperty(document, 'hidden', {value: true})")
    detect_scan(state, device=device["address"])
    expect(page.locator("#cases [data-row]")).to_contain_text("scan")
    expect(page).to_have_title("(4) door-lock · fedids")


def test_sensor_page_shows_refusal_and_received_intel(page, state, store):
    link = {"server": "server:1", "site": "north", "connected": False, "refusal": "It is revoked."}
    health = asdict(read_health(store)) | {"running": True, "following": True, "link": link}
    sql = "REPLACE INTO metadata VALUES ('health', ?)"
    store.query(sql, (json.dumps(health | {"noted": time.time()}),))
    save_controllers(store, [(CONTROLLER, 2, time.time() + DAY)])
    save_sightings(store, PrevalenceFilter(1, bytes(BLOOM_CELL_COUNT // 8)), time.time() + DAY)
    with lock_state_directory(state):
        page.goto("/sensor")
        expect(page.locator("h2.status")).to_have_text("The server refuses this site")
    expect(page.locator("#intel td")).to_have_text([CONTROLLER, "2 sites"])
    expect(page.locator("#intel")).to_contain_text("Sightings of 2 Jan 1970")


def test_status_follows_a_sensor_on_a_pipe_until_it_is_killed(page, state, tmp_path):
    """The only flow is a connection that began an hour ago and has just ended."""
    start = time.time() - START - 3600
    flow = make_flows(1, 443, start=start, like=ANSWERED, duration=3599.0)
    header, rows = format_zeek_log(flow, tmp_path)
    command = [*FEDIDS, "detect", "-", "--state", state]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL) as sensor:
        try:
            sensor.stdin.writelines([header, *rows])
            sensor.stdin.flush()
            page.goto("/devices")
            expect(page.locator("#list")).to_contain_text(DEVICE)
            expect(page.locator("#bar .status")).to_have_text("Watching")
        finally:
            sensor.kill()
    expect(page.locator("#bar .status")).to_have_text("The sensor has stopped")


def test_page_reports_a_lost_connection(browser, state):
    with closing(browser.new_page()) as page:
        with serve_console(state, "0", "") as link:
            page.goto(link)
            expect(page.locator("#disconnected")).to_be_hidden()
        expect(page.locator("#disconnected")).to_be_visible()


def test_markup_stays_text_and_every_page_fits_a_phone(page, state):
    markup = '"><img src=x onerror=alert(1)>{{7*7}}' + "w" * 150
    case_id = detect_scan(state, markup)
    fedids.verdict(state, case_id, "harmless", note=f"</blockquote>{markup}")
    device_path = f"/devices/{fedids.device(state, DEVICE)['id']}"
    page.set_viewport_size({"width": 320, "height": 640})
    for path in (
        "/?state=all",
        f"/cases/{case_id}",
        "/devices",
        device_path,
        "/suppressions",
        "/sensor",
    ):
        page.goto(path)
        assert (markup in page.inner_text("main")) == (path != "/sensor")
        assert page.locator("main img").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") == 320, path


def test_colors_follow_the_system_scheme(page):
    def get_lightness(scheme, style):
        page.emulate_media(color_scheme=scheme)
        return int(page.evaluate(f"getComputedStyle(document.body).{style}")[4:].split(",")[0])

    assert get_lightness("light", "backgroundColor") > 200 > 50 > get_lightness("light", "color")
    assert get_lightness("dark", "color") > 200 > 50 > get_lightness("dark", "backgroundColor")
