"""The chart's PromQL, and promtool to evaluate it."""

import json
import subprocess

from tests.support.kubernetes import tool


def chart_queries(objects):
    """Those of the dashboard and KEDA, and those of the alerts."""
    shown, alerts = [], []
    for (kind, name), each in objects.items():
        if kind == "ConfigMap" and name.endswith("-dashboard"):
            (text,) = each["data"].values()
            panels = json.loads(text.replace("$__rate_interval", "5m"))["panels"]
            shown += [target["expr"] for panel in panels for target in panel.get("targets", ())]
        elif kind == "ScaledObject":
            shown += [trigger["metadata"]["query"] for trigger in each["spec"]["triggers"]]
        elif kind == "PrometheusRule":
            alerts += [rule["expr"] for rule in each["spec"]["groups"][0]["rules"]]
    return shown, alerts


def promtool(folder, verb, document):
    """Runs `promtool check rules` or `promtool test rules` on a file, which it returns."""
    (file := folder / f"{verb}.yaml").write_text(json.dumps(document))
    result = subprocess.run([tool("promtool"), verb, "rules", file], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return file
