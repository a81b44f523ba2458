"""What the chart renders, and what it refuses. These need no cluster."""

import json
import subprocess

import pytest
import yaml

from scripts.chart_schema import SCHEMA, schema_text
from tests.k8s.chart import (
    CHART,
    EXAMPLES,
    MODEL,
    container_of,
    decoded,
    pod_of,
    render,
    template,
    values_text,
)
from tests.k8s.policies import OUTSIDE, Pod, allowed
from tests.k8s.sandbox import expand
from tests.support.kubernetes import tool
from warmroute.settings import load_settings

ROUTER, WORKER = ("Deployment", "warmroute"), ("Deployment", "warmroute-vllm-main")
INDEX, POOL = ("StatefulSet", "warmroute-index"), ("StatefulSet", "warmroute-pool")
SECRET = ("Secret", "warmroute")
GENERATED = ("apiKey", "adminToken", "saltSecret", "workerKey", "indexPassword", "poolPassword")
FIXED = {"secrets": {name: f"secret-{name}" for name in GENERATED}}
TEXT = "a b: \"c\" 'd' #e {{ f }} $(VLLM_API_KEY) $$ `g` \\ <é😀>"


def nested(flat):
    """{"a.b": 1} as {"a": {"b": 1}}."""
    result = {}
    for path, value in flat.items():
        *parents, last = path.split(".")
        place = result
        for key in parents:
            place = place.setdefault(key, {})
        place[last] = value
    return result


def kinds(objects, kind):
    return {name for each, name in objects if each == kind}


def test_the_schema_matches_the_values():
    assert SCHEMA.read_text() == schema_text(), "run `python -m scripts.chart_schema`"


@pytest.mark.parametrize("example", EXAMPLES)
def test_lint(example, tmp_path):
    (values := tmp_path / "values.json").write_text(values_text([EXAMPLES[example]]))
    command = [tool("helm"), "lint", "--strict", CHART, "--values", values]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
    assert "funcMap fail" not in result.stderr  # Lint only logs a template's refusal.


@pytest.mark.parametrize(
    ("values", "key"),
    [
        ({"router.image.repository": ""}, "router.image.repository"),
        ({"router.image.digest": "latest"}, "router.image.digest"),
        ({"worker.image.repository": ""}, "worker.image.repository"),
        ({"worker.image.repository": "vllm/vllm-openai"}, "models.main.image.repository"),
        ({"models": None}, "models"),
        ({"models.main.model": ""}, "models.main.model"),
        ({"models.main.model": "--help"}, "models.main.model"),
        ({"models.Big_One.model": "a"}, "Big_One"),
        ({"models.main.replica": 3}, "replica"),
        ({"models.main.extraArgs": ["--api_key=k"]}, "models.main.extraArgs"),
        ({"models.main.extraArgs": ["-tp", 2]}, "tensorParallelSize"),
        ({"models.main.extraArgs": ["--kv-events-config.topic", "t"]}, "models.main.extraArgs"),
        ({"models.main.extraArgs": ["--max-model-len 8192"]}, "--max-model-len=VALUE"),
        ({"models.main.pool.options.url": "redis://:pw@a"}, "models.main.pool.options.url"),
        ({"models.main.pool.options.thread": 2}, "thread"),
        ({"models.main.resources.limits.memory": "20Gi"}, "models.main.resources.limits.memory"),
        ({"models.main.drain.seconds": 301}, "router.drain.seconds"),
        ({"models.main.autoscaling.mode": "both"}, "models.main.autoscaling.mode"),
        ({"models.main.autoscaling.mode": "keda"}, "models.main.autoscaling.prometheusUrl"),
        ({"worker.autoscaling": {"mode": "hpa", "minReplicas": 9}}, "autoscaling.minReplicas"),
        ({"worker.env": [{"name": "HF_TOKEN", "value": "t"}]}, "models.main.env"),
        ({"worker.simulated": True, "worker.dataParallelSize": 2}, "main.dataParallelSize"),
        ({"router.drain": None}, "drain"),
        ({"router.replicas": -1}, "router.replicas"),
        ({"router.discover": ["llm/vllm"]}, "router.discover"),
        ({"router.workers": ["http://user:password@gpu:8000"]}, "router.workers"),
        ({"router.settings.max_hld": 3}, "max_hld"),
        ({"router.settings.api_keys": ["k"]}, "router.settings.api_keys"),
        ({"router.extraArgs": ["--redis=redis://:pw@a"]}, "router.extraArgs"),
        ({"router.autoscaling": {"enabled": True, "maxReplicas": 1}}, "autoscaling.minReplicas"),
        ({"router.autoscaling.enabled": True, "router.resources": None}, "requests.cpu"),
        ({"index.mode": "existing"}, "secrets.indexUrl"),
        ({"index.extraConfig": ["requirepass pw"]}, "index.extraConfig"),
        ({"secrets.poolUrl": "redis://a"}, "pool.mode"),
        ({"pool.maxMemory": "32GB"}, "pool.maxMemory"),
        ({"pool.maxMemory": "0Gi"}, "pool.maxMemory"),
        ({"pool.resources.limits.memory": "32Gi"}, "pool.resources.limits.memory"),
        ({"pool.shards": 1}, "pool.shards"),
        ({"secrets.existingSecret": "s", "secrets.apiKey": "k"}, "secrets.apiKey"),
        ({"secrets.apiKey": " ,\n"}, "secrets.apiKey"),
        ({"secrets.from.apiKey": {"name": "s"}}, "secrets.from.apiKey"),
        ({"networkPolicy.egress.dnsPorts": []}, "networkPolicy.egress.dnsPorts"),
        ({"networkPolicy.egress.dnsPorts": None}, "dnsPorts"),
        ({"serviceAccount.create": False}, "serviceAccount.name"),
        ({"ingress.enabled": True}, "ingress.host"),
        ({"httpRoute.enabled": True}, "httpRoute.parentRefs"),
        ({"monitoring.serviceMonitor.enabled": True}, "networkPolicy.monitoring"),
        ({"monitoring.alerts": {"enabled": True, "disabled": ["No"]}}, "alerts.disabled"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_impossible_values_fail_and_name_the_key(values, key):
    result = template(MODEL, nested(values))
    assert result.returncode == 1
    assert key in result.stderr.replace("/", ".")
    assert "nil pointer" not in result.stderr


def test_a_model_name_is_enough_and_needs_no_custom_resources():
    objects = render(MODEL)
    groups = {each["apiVersion"].rpartition("/")[0] for each in objects.values()}
    assert groups == {"", "apps", "policy", "networking.k8s.io", "rbac.authorization.k8s.io"}
    assert {ROUTER, WORKER, INDEX, POOL} <= objects.keys()
    rule = {"apiGroups": ["discovery.k8s.io"], "resources": ["endpointslices"]}
    assert objects["Role", "warmroute"]["rules"] == [rule | {"verbs": ["get", "list", "watch"]}]
    for key in (ROUTER, WORKER, INDEX, POOL, ("Pod", "warmroute-test")):
        spec = pod_of(objects[key])["spec"]
        assert spec["automountServiceAccountToken"] is (key == ROUTER)
        assert spec["enableServiceLinks"] is False


def test_each_part_can_be_an_existing_one():
    own = {
        "router.workers": ["http://gpu:8000"],
        "index.mode": "existing",
        "secrets.from.indexUrl": {"name": "redis", "key": "url"},
    }
    objects = render(nested(own))
    assert kinds(objects, "Deployment") == {"warmroute"}
    assert not kinds(objects, "StatefulSet") | kinds(objects, "Role")
    assert pod_of(objects[ROUTER])["spec"]["automountServiceAccountToken"] is False
    env = {item["name"]: item.get("valueFrom") for item in container_of(objects[ROUTER])["env"]}
    assert env["WARMROUTE_REDIS"] == {"secretKeyRef": {"name": "redis", "key": "url"}}

    objects = render(MODEL, nested({"pool.mode": "existing", "secrets.poolUrl": "rediss://pool"}))
    assert POOL not in objects
    assert decoded(objects[SECRET])["pool-url"] == "rediss://pool"
    assert "ValkeyTier" in str(objects[WORKER])
    assert "ValkeyTier" not in str(render(MODEL, {"pool": {"mode": "none"}}))


def test_secrets_are_random_and_only_in_the_secret():
    given = {"secrets": {"hfToken": "hf_abc", "tenants": {"ci": {"keys": ["sk-tenant"]}}}}
    objects = render(yaml.safe_load(EXAMPLES["fleet"].read_text()) | given)
    secrets, others = decoded(objects.pop(SECRET)), decoded(render(MODEL)[SECRET])
    assert len(set(secrets.values())) == len(secrets) == 10
    assert all(len(value) >= 40 and secrets[key] != value for key, value in others.items())
    assert [value for value in (*secrets.values(), "sk-tenant") if value in str(objects)] == []


def test_an_existing_secret_makes_rendering_repeatable():
    values = (EXAMPLES["fleet"], {"secrets": {"existingSecret": "mine"}})
    assert render(*values) == render(*values)
    assert SECRET not in render(*values)


@pytest.mark.parametrize(
    ("change", "restarted"),
    [
        ({"router.settings.max_hold": 5}, {ROUTER}),
        ({"secrets.apiKey": "new"}, {ROUTER}),
        ({"secrets.workerKey": "new"}, {ROUTER, WORKER}),
        ({"secrets.indexPassword": "new"}, {ROUTER, INDEX}),
        ({"secrets.poolPassword": "new"}, {WORKER, POOL}),
        ({"pool.extraConfig": ["hz 20"]}, {POOL}),
        ({"models.main.replicas": 5, "router.replicas": 5}, set()),
    ],
)
def test_a_change_restarts_only_the_pods_that_it_concerns(change, restarted):
    before, after = render(MODEL, FIXED), render(MODEL, FIXED, nested(change))
    workloads = (ROUTER, WORKER, INDEX, POOL)
    assert {key for key in workloads if pod_of(before[key]) != pod_of(after[key])} == restarted


def test_text_stays_text():
    model = {"model": TEXT, "extraArgs": [f"--chat-template={TEXT}\nline", "--seed", 123456789]}
    values = {"models.main": model, "router.settings.tokenizer": TEXT, "secrets.apiKey": TEXT}
    objects = render(nested(values | {"router.podAnnotations.note": TEXT}))
    words = [expand(w, {"VLLM_API_KEY": "leak"}) for w in container_of(objects[WORKER])["args"]]
    assert words[:4] == ["serve", TEXT, "--served-model-name", TEXT]
    assert words[-3:] == [f"--chat-template={TEXT}\nline", "--seed", "123456789"]
    config = yaml.safe_load(objects["ConfigMap", "warmroute"]["data"]["config.yaml"])
    assert config["tokenizer"] == decoded(objects[SECRET])["api-key"] == TEXT
    assert pod_of(objects[ROUTER])["metadata"]["annotations"]["note"] == TEXT


@pytest.mark.parametrize("ending", ["", "\n", "\r\n"])
def test_vllm_gets_the_key_that_the_router_sends(ending, tmp_path):
    # `find` is replaced, since it would clear this machine's /dev/shm.
    for name, script in {"find": "true", "vllm": 'printf "%s|" "$VLLM_API_KEY" "$@"'}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    key = "a $(b) %s \\n *" + ending
    env = {"PATH": f"{tmp_path}:/usr/bin:/bin", "VLLM_API_KEY": key}
    command = [expand(word, env) for word in container_of(render(MODEL)[WORKER])["command"]]
    output = subprocess.check_output([*command, "serve", "a b"], env=env)
    settings = load_settings({"workers": ["http://a"]}, {"WARMROUTE_WORKER_API_KEY": key}, None)
    assert output.decode() == f"{settings.worker_api_key.get_secret_value()}|serve|a b|"


@pytest.mark.parametrize("example", EXAMPLES)
def test_the_router_takes_its_settings(example, tmp_path):
    objects = render(EXAMPLES[example], nested({"router.settings.max_body_bytes": 100_000_000}))
    (config := tmp_path / "config.yaml").write_text(
        objects["ConfigMap", "warmroute"]["data"]["config.yaml"]
    )
    settings = load_settings({}, {}, config)
    assert settings.discover
    assert settings.max_body_bytes == 100_000_000
    grace = pod_of(objects[ROUTER])["spec"]["terminationGracePeriodSeconds"]
    assert grace > settings.shutdown_delay + settings.shutdown_timeout > 300


def test_user_ids_can_be_left_to_the_cluster():
    ids = {"podSecurityContext": dict.fromkeys(("runAsUser", "runAsGroup", "fsGroup"))}
    objects = render(MODEL, dict.fromkeys(("router", "worker", "valkey"), ids))
    for key in (ROUTER, WORKER, INDEX, POOL, ("Pod", "warmroute-test")):
        context = pod_of(objects[key])["spec"]["securityContext"]
        assert context["runAsNonRoot"]
        assert not context.keys() & ids["podSecurityContext"].keys()


def test_a_model_overrides_the_defaults_even_with_empty_values():
    own = {"surge": False, "tolerations": [], "gpuResource": "", "replicas": 0, "cache": {}}
    own |= {"pool": {"enabled": False}, "env": [{"name": "HF_HOME", "value": "/models"}]}
    shared = {"cache": {"persistentVolumeClaim": {"claimName": "models"}}, "dataParallelSize": 2}
    shared |= {"tensorParallelSize": 4, "image": {"digest": f"sha256:{'a' * 64}"}}
    objects = render(MODEL, {"worker": shared, "models": {"cpu": {"model": "m", **own}}})

    plain = objects[WORKER]
    assert container_of(plain)["image"] == f"warmroute-vllm@sha256:{'a' * 64}"
    assert container_of(plain)["resources"] == {
        "limits": {"nvidia.com/gpu": 8},
        "requests": {"cpu": 4, "memory": f"{(4 + 2 * 16 + 8 * 8) * 1024}Mi"},
    }
    assert plain["spec"]["strategy"]["rollingUpdate"] == {"maxSurge": 1, "maxUnavailable": 0}

    changed = objects["Deployment", "warmroute-vllm-cpu"]
    assert changed["spec"]["replicas"] == 0
    assert changed["spec"]["strategy"]["rollingUpdate"] == {"maxSurge": 0, "maxUnavailable": 1}
    assert "tolerations" not in pod_of(changed)["spec"]
    assert {"name": "cache", "emptyDir": {}} in pod_of(changed)["spec"]["volumes"]
    assert not container_of(changed)["resources"]["limits"]
    assert [e["value"] for e in container_of(changed)["env"] if e["name"] == "HF_HOME"] == [
        "/models"
    ]
    assert "ValkeyTier" not in str(changed)


@pytest.mark.parametrize("mode", ["none", "hpa", "keda"])
@pytest.mark.parametrize("fewest", [1, 2])
def test_one_owner_of_the_replicas_and_a_budget_only_for_several(mode, fewest):
    scaling = {"mode": mode, "minReplicas": fewest, "prometheusUrl": "http://prometheus"}
    replicas = fewest if mode == "none" else 3 - fewest
    objects = render(MODEL, {"worker": {"autoscaling": scaling, "replicas": replicas}})
    owners = {
        "none": "replicas" in objects[WORKER]["spec"],
        "hpa": ("HorizontalPodAutoscaler", WORKER[1]) in objects,
        "keda": ("ScaledObject", WORKER[1]) in objects,
    }
    assert [name for name, owns in owners.items() if owns] == [mode]
    assert (("PodDisruptionBudget", WORKER[1]) in objects) is (fewest > 1)


def test_long_and_odd_release_names_give_valid_distinct_names():
    model = {"models": {"m" * 20: {"model": "m"}}}
    names = [
        kinds(render(model, release=release), "Service")
        for release in ("a" * 52 + "1", "a" * 52 + "2", "1.0")
    ]
    assert len(set.union(*names)) == sum(map(len, names))
    assert all(len(n) <= 63 and n[0].isalpha() and "." not in n for n in set.union(*names))


def reachable(objects, others, ports):
    """Each "caller callee port" that the policies allow, with one of the release's pods in it."""
    policies = [each for (kind, _), each in objects.items() if kind == "NetworkPolicy"]
    own = {}
    for (kind, _), each in objects.items():
        if kind in ("Deployment", "StatefulSet", "Pod"):
            labels = pod_of(each)["metadata"]["labels"]
            own[labels["app.kubernetes.io/component"]] = Pod("ns", labels)
    pods = own | others
    return {
        f"{source} {target} {port}"
        for source in pods
        for target, served in ports.items()
        for port in served
        if {source, target} & own.keys() - {"test"} or target == "vllm"
        if allowed(policies, pods[source], pods[target], port)
    }


def test_policies_allow_the_wiring_and_nothing_else():
    objects = render(EXAMPLES["fleet"], {"worker": {"dataParallelSize": 2}})
    router = pod_of(objects[ROUTER])["metadata"]["labels"]
    others = {
        "neighbour": Pod("ns", {}),
        "other-release": Pod("ns", router | {"app.kubernetes.io/instance": "other"}),
        "same-labels": Pod("elsewhere", router),
        "gateway": Pod("gateways", {}),
        "prometheus": Pod("monitoring", {"app.kubernetes.io/name": "prometheus"}),
        "collector": Pod("monitoring", {}),
        "outside": OUTSIDE,
    }
    ports = {
        "router": (8000, 8001),
        "worker": (8000, 5557, 5558, 5559, 5657, 5658, 29500),
        "index": (6379,),
        "pool": (6379, 16379),
        "collector": (4318,),
        "outside": (53, 80, 443, 6443, 6379),
    }
    assert reachable(objects, others, ports) == {
        *("gateway router 8000", "test router 8000", "test router 8001"),
        *("prometheus router 8001", "prometheus worker 8000"),
        *(f"router worker {port}" for port in (8000, 5557, 5558, 5657, 5658)),
        *("router index 6379", "router collector 4318"),
        *("worker pool 6379", "pool pool 6379", "pool pool 16379"),
        *("router outside 53", "router outside 443", "router outside 6443"),
        *("worker outside 53", "worker outside 443", "pool outside 53"),
    }


def test_default_policies_open_only_the_main_port_to_strangers():
    ports = {"router": (8000, 8001), "worker": (8000, 5557), "index": (6379,), "pool": (6379,)}
    found = reachable(render(MODEL), {"stranger": Pod("ns", {})}, ports)
    assert {line for line in found if "stranger" in line} == {"stranger router 8000"}


@pytest.mark.parametrize(
    ("egress", "ports"), [({}, (53, 5353)), ({"dnsPorts": [8053]}, (8053,))], ids=["usual", "set"]
)
def test_policies_allow_dns_on_the_resolvers_own_port(egress, ports):
    objects = render(EXAMPLES["fleet"], {"networkPolicy": {"egress": egress}})
    resolver = Pod("openshift-dns", {})
    policies = [each for (kind, _), each in objects.items() if kind == "NetworkPolicy"]
    for key in (ROUTER, ("Deployment", "warmroute-vllm-coder"), POOL, ("Pod", "warmroute-test")):
        pod = Pod("ns", pod_of(objects[key])["metadata"]["labels"])
        open_ports = [p for p in (53, 5353, 8053) if allowed(policies, pod, resolver, p)]
        assert open_ports == list(ports)


@pytest.mark.parametrize("tls", ["", "certificate"])
def test_the_notes_warn_of_a_published_service_without_tls(tls):
    values = nested({"router.service.type": "LoadBalancer", "router.tls.existingSecret": tls})
    command = [tool("helm"), "install", "warmroute", CHART, "--dry-run=client", "--values=-"]
    output = subprocess.check_output(command, input=values_text([MODEL, values]), text=True)
    assert ("LoadBalancer Service in the clear" in output) is (not tls)


def test_policies_for_existing_parts():
    values = {
        "router.workers": ["http://[fd00::1]:9000/v1"],
        "index.mode": "existing",
        "secrets.indexUrl": "redis://index",
        "networkPolicy.monitoring": [{"podSelector": {"matchLabels": {"app": "scraper"}}}],
    }
    others = {
        "vllm": Pod("llm", {"app": "vllm"}),
        "stranger": Pod("llm", {"app": "scraper"}),
        "scraper": Pod("ns", {"app": "scraper"}),
        "outside": OUTSIDE,
    }
    ports = {"vllm": (8000, 7000), "outside": (80, 5557, 5657, 6379, 9000)}
    assert reachable(render(EXAMPLES["existing"], nested(values)), others, ports) == {
        *("router vllm 8000", "router vllm 7000", "scraper vllm 8000"),
        *("vllm vllm 8000", "vllm vllm 7000"),
        *(f"router outside {port}" for port in (5557, 5657, 6379, 9000)),
    }


def test_routes_allow_long_streams_and_large_bodies():
    values = {"router.settings.max_body_bytes": 2**27, "ingress.timeoutSeconds": 7200}
    ingress = render(EXAMPLES["full"], nested(values))["Ingress", "warmroute"]
    nginx = {key.rpartition("/")[2]: v for key, v in ingress["metadata"]["annotations"].items()}
    assert nginx["proxy-body-size"] == nginx["client-max-body-size"] == str(2**27)
    assert nginx["timeout-server"] == "7200s"
    (rule,) = render(EXAMPLES["fleet"])["HTTPRoute", "warmroute"]["spec"]["rules"]
    assert rule["timeouts"] == {"request": "3600s"}


def test_the_dashboard_has_no_overlap_and_no_rows_for_absent_parts():
    def panels(example):
        objects = render(EXAMPLES[example], nested({"monitoring.dashboard.enabled": True}))
        return json.loads(*objects["ConfigMap", "warmroute-dashboard"]["data"].values())["panels"]

    everything = panels("fleet")
    cells = [
        (place["x"] + x, place["y"] + y)
        for place in (panel["gridPos"] for panel in everything)
        for x in range(place["w"])
        for y in range(place["h"])
    ]
    assert len(set(cells)) == len(cells) == 24 * (max(y for _, y in cells) + 1)
    assert len({panel["id"] for panel in everything}) == len(everything)
    assert "vllm:" in str(everything)
    assert "vllm:" not in str(panels("existing"))
