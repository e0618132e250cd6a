import json
import subprocess
import sys

from support.monitoring import DEPLOY, ROOT, run_promtool


def load_dashboards(directory=DEPLOY / "grafana/dashboards"):
    return {path.name: json.loads(path.read_text()) for path in directory.glob("*.json")}


def test_prometheus_config_is_valid():
    run_promtool("check", "config", DEPLOY / "prometheus/prometheus.yml")


def test_alert_rules_fire_only_on_faults():
    run_promtool("test", "rules", *ROOT.glob("tests/deploy/*alerts.yml"))


def test_committed_dashboards_are_up_to_date(tmp_path):
    subprocess.run([sys.executable, DEPLOY / "grafana/build.py", tmp_path], check=True)
    assert load_dashboards(tmp_path) == load_dashboards(), "run `make dashboards`"


def test_panels_fit_dashboard_width():
    for dashboard in load_dashboards().values():
        for panel in dashboard["panels"]:
            assert panel["gridPos"]["x"] + panel["gridPos"]["w"] <= 24, panel["title"]
