"""The Flask application. Each request reads the store through a connection of its own."""

import shlex
from pathlib import Path

from flask import Flask, g, render_template, request
from werkzeug.exceptions import HTTPException

from fedids_base.errors import FedidsError
from fedids_console import case_pages, device_pages, formatting, health_pages, rendering
from fedids_console.authentication import RequestAuthenticator
from fedids_detection.cases.search import UnknownCaseError
from fedids_detection.cases.verdicts import MAX_NOTE_LENGTH
from fedids_detection.state.edits import MAX_NAME_LENGTH
from fedids_detection.store import FLEET_FILE_NAME, SensorStore, find_store_path
from fedids_detection.times import RETENTION_DAYS


def create_app(state: Path, authenticator: RequestAuthenticator, *, demo: bool = False) -> Flask:
    app, is_fleet = Flask(__name__), find_store_path(state) == state / FLEET_FILE_NAME
    app.jinja_options = {"finalize": formatting.sanitize_output}
    app.jinja_options |= {"trim_blocks": True, "lstrip_blocks": True}
    app.jinja_env.filters |= {function.__name__: function for function in formatting.FILTERS}
    app.jinja_env.globals |= {
        "build_query": rendering.build_query,
        "demo": demo,
        "is_fleet": is_fleet,
        "max_name_length": MAX_NAME_LENGTH,
        "max_note_length": MAX_NOTE_LENGTH,
        "retention_days": RETENTION_DAYS,
        "state_argument": shlex.quote(bytes(state).decode(errors="replace")),
    }
    health = health_pages.federation_blueprint if is_fleet else health_pages.sensor_blueprint
    for blueprint in (case_pages.blueprint, device_pages.blueprint, health):
        app.register_blueprint(blueprint)

    @app.get("/status-bar")
    def show_status_bar() -> str:
        """Render only the layout, for pages whose content must not change while it is read."""
        return rendering.render_page("layout.html")

    @app.before_request
    def open_store() -> None:
        if request.endpoint != "static":  # Until a sensor creates its store, it is empty.
            g.store = SensorStore(state if find_store_path(state) else None)

    app.before_request(authenticator.authenticate)
    app.after_request(authenticator.add_security_headers)

    @app.teardown_request
    def close_store(_: BaseException | None) -> None:
        if "store" in g:
            g.store.close()

    @app.errorhandler(HTTPException)
    def render_http_error(error: HTTPException) -> tuple[str, int]:
        page = render_template("error.html", title=error.name, error=error.description)
        return page, error.code or 500

    @app.errorhandler(FedidsError)
    def render_error(error: FedidsError) -> tuple[str, int]:
        page = render_template("error.html", title="That did not work", error=str(error))
        return page, 404 if isinstance(error, UnknownCaseError) else 400

    return app
