"""What all pages share: the layout's values, query strings and pagination."""

from dataclasses import dataclass
from typing import Any
from urllib.parse import urlencode

from flask import g, render_template, request

from fedids_console.status import get_fleet_status, get_sensor_status
from fedids_detection.cases.repository import count_open_cases
from fedids_detection.health import read_health


@dataclass(frozen=True)
class Page:
    """One page of `total` items, selected by the query parameter `parameter`."""

    total: int
    size: int = 50
    parameter: str = "page"

    @property
    def last(self) -> int:
        return max(1, -(-self.total // self.size))

    @property
    def number(self) -> int:
        return min(max(1, request.args.get(self.parameter, 1, type=int)), self.last)

    @property
    def offset(self) -> int:
        return (self.number - 1) * self.size

    def slice[T](self, items: list[T]) -> list[T]:
        return items[self.offset : self.offset + self.size]


def render_page(template: str, **values: Any) -> str:
    store = g.store
    health, open_count = read_health(store), count_open_cases(store)
    status = get_fleet_status(store) if store.is_fleet else get_sensor_status(health, store.path)
    return render_template(template, health=health, status=status, open_count=open_count, **values)


def get_parameter(name: str) -> str:
    return request.args.get(name, "").strip()


def build_query(**overrides: object) -> str:
    """Return the current query string with `overrides` applied. An empty value removes its key."""
    parameters = request.args.to_dict() | overrides
    return "?" + urlencode({key: value for key, value in parameters.items() if value})
