"""Builders for the dashboards and their panels, on the Grafana Foundation SDK.

`queries` maps each legend to a PromQL expression. `width` is in grid columns, of 24 in a row.
"""

from collections.abc import Mapping, Sequence

from grafana_foundation_sdk.builders import (
    bargauge,
    common,
    dashboard,
    prometheus,
    stat,
    timeseries,
)
from grafana_foundation_sdk.models import common as styles
from grafana_foundation_sdk.models.dashboard import (
    DashboardLinkType,
    DataSourceRef,
    FieldColorModeId,
    Threshold,
    ThresholdsMode,
)

Panel = stat.Panel | timeseries.Panel | bargauge.Panel
Queries = Mapping[str, str]
Rows = Mapping[str, Sequence[Panel]]
DATA_SOURCE = DataSourceRef(type_val="prometheus", uid="prometheus")


def build_dashboard(uid: str, title: str, rows: Rows) -> dashboard.Dashboard:
    links = dashboard.DashboardLink("Dashboards").type(DashboardLinkType.DASHBOARDS)
    links.placement(None)  # show them above the panels; the SDK's default is a menu
    builder = dashboard.Dashboard(title).uid(uid).tags(["fedids"]).link(links.tags(["fedids"]))
    builder.refresh("5s").time("now-15m", "now").timezone("browser")
    panel_id = 0
    for heading, panels in rows.items():
        builder.with_row(dashboard.Row(heading).id(panel_id := panel_id + 1))
        for panel in panels:
            builder.with_panel(panel.id(panel_id := panel_id + 1))
    return builder


def make_stat(
    title: str, queries: Queries, unit: str = "short", width: int = 4, red_at: float | None = None
) -> stat.Panel:
    """Make a panel of current values, which are red at or above `red_at`."""
    panel = stat.Panel().graph_mode(styles.BigValueGraphMode.NONE).reduce_options(_make_reducer())
    _configure_panel(panel, title, queries, unit, width, height=4, instant=True)
    return panel.thresholds(_make_thresholds(red_at))


def make_legend_stat(title: str, queries: Queries, width: int = 4) -> stat.Panel:
    """Make a panel that shows the legend of each existing series, without its value."""
    return make_stat(title, queries, width=width).text_mode(styles.BigValueTextMode.NAME)


def make_graph(
    title: str, queries: Queries, unit: str = "short", width: int = 8
) -> timeseries.Panel:
    panel = timeseries.Panel().line_width(2)
    _configure_panel(panel, title, queries, unit, width, height=8, instant=False)
    legend = common.VizLegendOptions().show_legend(True).placement(styles.LegendPlacement.BOTTOM)
    panel.legend(legend.display_mode(styles.LegendDisplayMode.LIST))
    return panel.color_scheme(dashboard.FieldColor().mode(FieldColorModeId.PALETTE_CLASSIC))


def make_bars(
    title: str, queries: Queries, unit: str = "short", width: int = 8, red_at: float | None = None
) -> bargauge.Panel:
    """Make a panel with a bar for each series' current value, red at or above `red_at`."""
    panel = (
        bargauge.Panel()
        .orientation(styles.VizOrientation.HORIZONTAL)
        .reduce_options(_make_reducer())
    )
    _configure_panel(panel, title, queries, unit, width, height=8, instant=True)
    return panel.min(0).thresholds(_make_thresholds(red_at))


def _configure_panel(
    panel: Panel, title: str, queries: Queries, unit: str, width: int, height: int, instant: bool
) -> None:
    panel.title(title).datasource(DATA_SOURCE).unit(unit).span(width).height(height)
    for index, (legend, expression) in enumerate(queries.items()):
        query = prometheus.Dataquery().expr(expression).legend_format(legend)
        query.ref_id(chr(ord("A") + index))
        panel.with_target(query.instant() if instant else query.range())


def _make_reducer() -> common.ReduceDataOptions:
    return common.ReduceDataOptions().calcs(["lastNotNull"])


def _make_thresholds(red_at: float | None) -> dashboard.ThresholdsConfig:
    red = [] if red_at is None else [Threshold(value=red_at, color="red")]
    steps = [Threshold(color="green"), *red]
    return dashboard.ThresholdsConfig().mode(ThresholdsMode.ABSOLUTE).steps(steps)
