"""Each alert fires on its own fault and on no other, as promtool evaluates it."""

from tests.k8s.chart import EXAMPLES, render
from tests.k8s.queries import promtool
from tests.k8s.sandbox import ROOT

_REQUESTS = "gen_ai_server_request_duration_seconds_count http_response_status_code="
_FIRST_TOKEN = "gen_ai_server_time_to_first_token_seconds_bucket gen_ai_request_model=m le="
# A gauge's value, or with + what a counter gains in a minute. None is no series.
HEALTHY = {
    "up": "1",
    "warmroute_held_requests": "0",
    "warmroute_discovery_up source=s": "1",
    "warmroute_worker_up worker=a": "1",
    "warmroute_worker_up worker=b": "1",
    f"{_REQUESTS}200": "+100",
    f"{_REQUESTS}429": "+50",
    f"{_REQUESTS}502": "+2",
    f"{_FIRST_TOKEN}10": "+99",
    f"{_FIRST_TOKEN}40": "+100",
    f"{_FIRST_TOKEN}+Inf": "+100",
    "warmroute_kv_events_total worker=a kind=batches": "+100",
    "warmroute_kv_events_total worker=a kind=gaps": "+0",
    "warmroute_worker_prompt_tokens_total worker=a": "+100000",
    "warmroute_worker_cached_tokens_total worker=a": "+90000",
    # An idle worker sends no events either.
    "warmroute_kv_events_total worker=b kind=batches": "+0",
    "warmroute_worker_prompt_tokens_total worker=b": "+0",
    "warmroute_worker_cached_tokens_total worker=b": "+0",
    "warmroute_tokenizations_total model=m kind=local": "+100",
    "warmroute_tokenizations_total model=m kind=estimate": "+1",
    "warmroute_insight_turns_total kind=unsaved": "+0",
    "vllm:warmroute_pool_up": "1",
}
FAULTS = {
    None: {},
    "WarmrouteDown": dict.fromkeys(HEALTHY) | {"up": "0"},
    "WarmrouteNoWorkers": {f"warmroute_worker_up worker={name}": None for name in "ab"},
    "WarmrouteWorkerDown": {"warmroute_worker_up worker=b": "0"},
    "WarmrouteDiscoveryFailing": {"warmroute_discovery_up source=s": "0"},
    "WarmrouteErrors": {f"{_REQUESTS}502": "+20"},
    "WarmrouteSlowFirstToken": {f"{_FIRST_TOKEN}10": "+50"},
    "WarmrouteOverloaded": {"warmroute_held_requests": "3"},
    "WarmrouteEventsSilent": {"warmroute_kv_events_total worker=a kind=batches": None},
    "WarmrouteEventsLost": {"warmroute_kv_events_total worker=a kind=gaps": "+2"},
    "WarmrouteTokensEstimated": {"warmroute_tokenizations_total model=m kind=local": "+0"},
    "WarmrouteIndexDown": {"warmroute_insight_turns_total kind=unsaved": "+10"},
    "WarmroutePoolDown": {"vllm:warmroute_pool_up": "0"},
}


def series(state, namespace):
    for text, value in state.items():
        name, *labels = text.split()
        job = "warmroute-vllm-coder" if name.startswith("vllm:") else "warmroute-admin"
        pairs = [label.split("=") for label in (f"namespace={namespace}", f"job={job}", *labels)]
        if value:
            yield {
                "series": name + "{" + ",".join(f'{k}="{v}"' for k, v in pairs) + "}",
                "values": f"0{value}x30" if value.startswith("+") else f"{value}+0x30",
            }


def test_alerts_fire_on_their_faults(tmp_path):
    rules = render(EXAMPLES["fleet"])["PrometheusRule", "warmroute"]["spec"]
    names = {rule["alert"] for rule in rules["groups"][0]["rules"]}
    assert names == FAULTS.keys() - {None}
    troubleshooting = (ROOT / "docs/troubleshooting.md").read_text()
    assert [name for name in names if name not in troubleshooting] == []

    firing = 'count by (alertname) (ALERTS{alertstate="firing"})'
    tests = [
        {
            "interval": "1m",
            # A healthy release in another namespace must hide nothing.
            "input_series": [*series(HEALTHY | fault, "ns"), *series(HEALTHY, "other")],
            "promql_expr_test": [
                {"expr": firing, "eval_time": "1m", "exp_samples": []},
                {
                    "expr": firing,
                    "eval_time": "30m",
                    "exp_samples": [{"labels": f'{{alertname="{name}"}}', "value": 1}] * bool(name),
                },
            ],
        }
        for name, fault in FAULTS.items()
    ]
    file = promtool(tmp_path, "check", rules)
    promtool(tmp_path, "test", {"rule_files": [str(file)], "tests": tests})


def test_alerts_can_be_labelled_and_left_out():
    alerts = {"disabled": ["WarmrouteDown"], "alertLabels": {"team": "ml"}, "errorShare": 0.2}
    objects = render(EXAMPLES["fleet"], {"monitoring": {"alerts": alerts}})
    (group,) = objects["PrometheusRule", "warmroute"]["spec"]["groups"]
    rules = {rule["alert"]: rule for rule in group["rules"]}
    assert "WarmrouteDown" not in rules
    assert rules["WarmrouteErrors"]["expr"].endswith("> 0.2")
    assert rules["WarmrouteErrors"]["labels"] == {"severity": "critical", "team": "ml"}
