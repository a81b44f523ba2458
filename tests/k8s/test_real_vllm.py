"""A full install whose worker is real vLLM on the CPU, with a Cluster as its pool."""

import asyncio
import json
import re
import secrets

import aiohttp
import pytest
from prometheus_client.parser import text_string_to_metric_families

from scripts import processor
from tests.k8s.chart import EXAMPLES, Release, container_of, render
from tests.k8s.queries import chart_queries, promtool
from tests.k8s.sandbox import expand
from tests.support import vllm
from tests.support.pool import wait_for

DTYPE = "bfloat16" if "avx512_bf16" in processor.features() else "float32"
FLAGS = [f"--dtype={DTYPE}", "--max-model-len=2048", "--kv-cache-memory-bytes=200000000"]
VALUES = {
    "router": {"replicas": 1},
    "models": {
        "smol": {
            "model": vllm.MODEL,
            "servedNames": [vllm.SERVED],
            "toolCallParser": "hermes",
            "replicas": 1,
            "gpuResource": "",
            "pool": {"hostCache": "256Mi", "options": {"threads": 2}},
            "extraArgs": [*FLAGS, "--enforce-eager"],
            "env": [{"name": "VLLM_SERVER_DEV_MODE", "value": "1"}],
            "drain": {"delaySeconds": 1},
        }
    },
    "pool": {"mode": "cluster", "maxMemory": "256Mi"},
    "secrets": {"poolPassword": "p@ss/w#rd $(HOME) %41+"},
}
MONITORED = {
    "networkPolicy": {"monitoring": [{"podSelector": {}}]},
    "monitoring": {part: {"enabled": True} for part in ("serviceMonitor", "alerts", "dashboard")},
    "worker": {"autoscaling": {"mode": "keda", "prometheusUrl": "http://prometheus:9090"}},
}
# Runs in vLLM's environment. The pool's options are checked by the code that a worker uses.
PARSE = """
import json, sys
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.utils.argparse_utils import FlexibleArgumentParser
from warmroute_pool.options import read_options

parser, serve = FlexibleArgumentParser(), ServeSubcommand()
serve.subparser_init(parser.add_subparsers(dest="subparser"))
for words in json.load(sys.stdin):
    serve.validate(args := parser.parse_args(words))
    assert args.kv_events_config.enable_kv_cache_events
    if transfer := args.kv_transfer_config:
        (tier,) = transfer.kv_connector_extra_config["secondary_tiers"]
        read_options({name: tier[name] for name in tier.keys() - {"type", "module_path"}})
    print("parsed", json.dumps([args.model_tag, args.served_model_name]))
"""


@pytest.fixture(scope="module")
def running(kube):
    vllm.require_vllm()
    with Release(kube).node() as release:
        release.apply("install", VALUES, wait=True)
        yield release


def test_helm_test_and_the_doctor_pass(running):
    passed, log = running.test()
    assert passed, log
    (router,) = running.pods("router")
    doctor = running.exec(
        router, "warmroute", "doctor", "--config=/config/config.yaml", check=False
    )
    assert doctor.returncode == 0, doctor.stdout + doctor.stderr
    for finding in ("KV events arrive", "can be replayed", "local tokens equal", "shares KV"):
        assert finding in doctor.stdout
    (pod,) = running.pods("worker")
    logs = running.log(pod) + running.log(router)
    assert [key for key, value in running.secrets().items() if value in logs] == []
    assert "The KV pool's store" not in logs  # It warns so of wrong eviction settings.


def test_vllm_takes_the_arguments_of_every_example(running):
    unusual = {"servedNames": ["a b", "$(HOME)"], "dataParallelSize": 2, "reasoningParser": "qwen3"}
    unusual = {"ipFamily": "IPv6", "pool": {"mode": "none"}, "models": {"main": unusual}}
    commands = [
        [expand(word, {"HOME": "/"}) for word in container_of(each)["args"]]
        for layers in ([EXAMPLES["full"]], [EXAMPLES["fleet"]], [EXAMPLES["full"], unusual])
        for (kind, name), each in render(*layers).items()
        if kind == "Deployment" and "-vllm-" in name
    ]
    (pod,) = running.pods("worker")
    output = running.exec(pod, "python", "-c", PARSE, input=json.dumps(commands)).stdout
    assert [json.loads(found) for found in re.findall("^parsed (.*)", output, re.M)] == [
        ["Qwen/Qwen3-8B", ["Qwen/Qwen3-8B"]],
        ["Qwen/Qwen3-32B", ["coder"]],
        ["meta-llama/Llama-3.1-8B-Instruct", ["small"]],
        ["Qwen/Qwen3-8B", ["a b", "$(HOME)"]],
    ]


async def scrape(session, release, objects):
    """Series and their values, found and labelled as the Prometheus Operator would."""
    series = {}
    for monitor in (
        each["spec"] for (kind, _), each in objects.items() if kind == "ServiceMonitor"
    ):
        (endpoint,) = monitor["endpoints"]
        headers = {}
        if reference := endpoint.get("authorization", {}).get("credentials"):
            headers["Authorization"] = f"Bearer {release.secrets()[reference['key']]}"
        selector = ",".join(map("=".join, monitor["selector"]["matchLabels"].items()))
        (piece,) = release.get("endpointslices", "--selector", selector)["items"]
        (port,) = (port["port"] for port in piece["ports"] if port["name"] == endpoint["port"])
        (pod,) = piece["endpoints"]
        job = piece["metadata"]["labels"]["kubernetes.io/service-name"]
        target = {"namespace": release.namespace, "job": job, "pod": pod["targetRef"]["name"]}
        url = f"http://{pod['addresses'][0]}:{port}{endpoint['path']}"
        text = await (await session.get(url, headers=headers)).text()
        for family in text_string_to_metric_families(f"{text}\nup 1\n"):
            for name, labels, value, *_ in family.samples:
                pairs = (f"{k}={json.dumps(v)}" for k, v in sorted((labels | target).items()))
                series[f"{name}{{{','.join(pairs)}}}"] = value
    return series


async def use_everything(session, release):
    """Some series appear only with their first event."""
    (router,), (worker,) = release.addresses("router"), release.addresses("worker")
    key = {"Authorization": f"Bearer {release.secrets()['api-key']}"}
    prompt = f"{secrets.token_hex(8)} {'one two three four ' * 70}"

    async def chat(*texts):
        roles = ("system", "user", "assistant", "user", "assistant", "user")
        messages = [{"role": r, "content": text} for r, text in zip(roles, texts, strict=False)]
        body = {"model": vllm.SERVED, "messages": messages, "max_tokens": 4, "stream": True}
        body |= {"stream_options": {"include_usage": True}, "prompt_cache_key": "one"}
        url = f"http://{router}:8000/v1/chat/completions"
        text = await (await session.post(url, json=body, headers=key)).text()
        return int(re.findall(r'"cached_tokens": ?(\d+)', text)[-1])

    async def pool_metric(name):
        text = await (await session.get(f"http://{worker}:8000/metrics")).text()
        return sum(map(float, re.findall(rf"^vllm:{name}{{.*}} (\S+)$", text, re.M)))

    written = await pool_metric("kv_offload_tiering_write_bytes_total")
    assert await chat(prompt, "Hello") == 0
    while await pool_metric("kv_offload_tiering_write_bytes_total") == written:
        await asyncio.sleep(0.2)
    reset = f"http://{worker}:8000/reset_prefix_cache?reset_external=true"
    while not (await (await session.post(reset)).json())["success"]:
        await asyncio.sleep(0.2)
    assert await chat(prompt, "Hello", "Hi", "Again") >= 256  # Only the pool has it now.
    await chat(f"Today is Monday. {prompt}", "Hello", "Hi", "Again", "Hi", "More")  # A break.

    # The worker loses the pool with a node, and finds it again at the node's new address.
    release.kubectl("delete", "pod", "warmroute-pool-1")
    while not (
        await pool_metric("warmroute_pool_errors_total") and await pool_metric("warmroute_pool_up")
    ):
        await asyncio.sleep(0.2)


def test_every_query_finds_its_series_in_a_live_scrape(running, tmp_path):
    objects = render(VALUES, MONITORED, namespace=running.namespace)

    async def scenario():
        async with aiohttp.ClientSession(raise_for_status=True) as session, asyncio.timeout(400):
            await use_everything(session, running)
            (tmp_path / "scrape").write_text(json.dumps(await scrape(session, running, objects)))

    running.kube.inside(scenario)
    shown, alerts = chart_queries(objects)
    # No request has failed and no event was lost, so any value stands for those.
    alerts = [re.sub(r'=~"(5\.\.|gaps\|unreadable)"', '=~".+"', query) for query in alerts]
    selectors = {found for q in shown + alerts for found in re.findall(r"[\w:]+\{[^}]*\}", q)}
    assert len(selectors) > 30
    names = {selector.partition("{")[0] for selector in selectors}
    series = json.loads((tmp_path / "scrape").read_text())
    series = {key: value for key, value in series.items() if key.partition("{")[0] in names}
    # Each label that a query groups by must be on the series too.
    grouped = {
        f'{selector[:-1]}, {label}!=""}}'
        for query in shown + alerts
        for labels, selector in re.findall(r"by \(([^)]*)\) \([\s\w(]*?([\w:]+\{[^}]*\})", query)
        for label in labels.split(", ")
    }
    test = {
        "input_series": [{"series": s, "values": f"0 {value:f}"} for s, value in series.items()],
        "interval": "1m",
        "promql_expr_test": [
            {"expr": f"count({q}) > bool 0", "eval_time": "1m", "exp_samples": [{"value": 1}]}
            for q in sorted({*selectors, *grouped, *shown})
        ],
    }
    promtool(tmp_path, "test", {"tests": [test]})


def test_a_terminating_worker_finishes_its_stream(running):
    (router,), (pod,) = running.addresses("router"), running.pods("worker")
    key = {"Authorization": f"Bearer {running.secrets()['api-key']}"}
    body = {"model": vllm.SERVED, "prompt": "Hi", "max_tokens": 100, "ignore_eos": True}
    body |= {"stream": True, "stream_options": {"include_usage": True}}

    async def scenario():
        async with aiohttp.ClientSession(headers=key, raise_for_status=True) as session:
            response = await session.post(f"http://{router}:8000/v1/completions", json=body)
            await response.content.readline()
            running.kubectl("scale", "deployment/warmroute-vllm-smol", "--replicas=0")
            assert re.search(r'"completion_tokens": ?100\b', await response.text())

    running.kube.inside(scenario)
    wait_for((running.folder / pod / "exits").exists, 120)
    assert (running.folder / pod / "exits").read_text() == "0\n"
