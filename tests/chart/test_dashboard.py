"""The dashboard's ConfigMap. The cluster tests check its queries."""

import json

from sandbox.install import CHART


def test_dashboard_is_optional_and_rendered_unchanged(render):
    assert "muster-dashboard" not in render().text
    config_map = render(dashboard={"enabled": True, "namespace": "grafana"}).get(
        "ConfigMap", "muster-dashboard"
    )
    assert (config_map["metadata"]["namespace"], config_map["metadata"]["labels"]["grafana_dashboard"]) == (
        "grafana",
        "1",
    )
    assert json.loads(config_map["data"]["muster.json"]) == json.loads(
        (CHART / "dashboards/muster.json").read_text()
    )
