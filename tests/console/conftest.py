import os
import shutil
from contextlib import ExitStack, closing

import pytest
from playwright.sync_api import sync_playwright

import fedids
from fedids_console.demo import create_demo_state
from fedids_console.server import serve_console
from fedids_detection.store import SensorStore
from support.cases import ConsoleSession
from support.monitoring import require_tool

FLAGS = "--disable-gpu --disable-quic --no-first-run --disable-background-networking "
FLAGS += "--disable-component-update --disable-sync"


@pytest.fixture(scope="session")
def demo_state():
    with create_demo_state() as state:
        yield state


@pytest.fixture
def state(demo_state, tmp_path):
    return shutil.copytree(demo_state, tmp_path / "site")


@pytest.fixture
def store(state):
    with closing(SensorStore(state)) as store:
        yield store


@pytest.fixture
def camera(state):
    """The demo's most severe case."""
    return fedids.cases(state)[0]


@pytest.fixture
def open_session():
    """Serve a state directory, and return a session with that console."""
    with ExitStack() as stack:
        yield lambda state: stack.enter_context(
            ConsoleSession(stack.enter_context(serve_console(state, "0", "")))
        )


@pytest.fixture
def session(open_session, state):
    return open_session(state)


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which(require_tool("chromium", "chromium"))
    with sync_playwright() as playwright:
        # Chromium's sandbox does not start as root.
        options = {"args": FLAGS.split(), "chromium_sandbox": os.geteuid() != 0}
        with closing(playwright.chromium.launch(executable_path=chromium, **options)) as browser:
            yield browser


@pytest.fixture
def page(browser, session):
    """A page that must end with no script or policy error, and no request to another server."""
    with closing(browser.new_context(base_url=session.origin)) as context:
        page, errors = context.new_page(), []
        page.on("pageerror", errors.append)
        page.on("console", lambda message: "409" in message.text or errors.append(message.text))
        page.on("request", lambda r: r.url.startswith(session.origin) or errors.append(r.url))
        page.goto(session.link)
        yield page
    assert errors == []
