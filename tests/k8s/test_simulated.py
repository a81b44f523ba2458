"""deploy/values-simulated.yaml, with its pods running as processes."""

import asyncio
import ipaddress
import json
import re
from pathlib import Path

import aiohttp

from tests.k8s.chart import CHART, SIMULATED, Release
from tests.k8s.policies import OUTSIDE, Pod, allowed
from tests.k8s.sandbox import ROOT, main_process
from tests.support.certificates import make_certificate
from tests.support.pool import wait_for

_LISTENING, _ESTABLISHED = "0A", "01"
QUICK = {"router": {"drain": {"delaySeconds": 2}}, "worker": {"drain": {"delaySeconds": 3}}}


def connections(release):
    """(caller, callee, port) for each connection that a pod has open."""
    pods = {name: pod for name, pod in release.pods().items() if name != "warmroute-test"}
    at = {
        p["status"]["podIP"]: Pod(release.namespace, p["metadata"]["labels"]) for p in pods.values()
    }
    for name, pod in pods.items():
        table = Path(f"/proc/{main_process(release.folder / name)}/net/tcp").read_text()
        rows = [line.split()[1:4] for line in table.splitlines()[1:]]
        served = {local[-4:] for local, _, state in rows if state == _LISTENING}
        for local, remote, state in rows:
            if state == _ESTABLISHED and local[-4:] not in served:
                address = str(ipaddress.ip_address(bytes.fromhex(remote[:8])[::-1]))
                yield at[pod["status"]["podIP"]], at.get(address, OUTSIDE), int(remote[-4:], 16)


def test_it_installs_passes_helm_test_and_replaces_its_workers_under_traffic(kube):
    password = {"secrets": {"indexPassword": "p@ss/w#rd $(HOME) %41+"}}
    values = (SIMULATED, QUICK, password, {"models": {"sim": {"replicas": 2}}})
    with Release(kube).node() as release:
        release.apply("install", *values, wait=True)
        passed, log = release.test()
        assert passed, log
        assert "2 workers are up, and 2 offer KV events" in log
        assert "a repeat had 0 " not in log

        policies, seen = release.get("networkpolicies")["items"], list(connections(release))
        assert {port for *_, port in seen} >= {8000, 5557, 6379, 6443}
        assert [each for each in seen if not allowed(policies, *each)] == []

        keys, routers, old = release.secrets(), release.addresses("router"), release.pods("worker")
        body = {"model": "sim", "prompt": "one two three " * 100, "max_tokens": 600, "stream": True}

        async def scenario():
            faster = {"models": {"sim": {"extraArgs": ["--speed", 1.5]}}}
            upgrade = asyncio.create_task(
                asyncio.to_thread(release.apply, "upgrade", *values, faster, wait=True)
            )

            async def client(session, router):
                while not (upgrade.done() and all(exits(release, pod) for pod in old)):
                    async with session.post(f"http://{router}:8000/v1/completions", json=body) as r:
                        assert (await r.text()).endswith("data: [DONE]\n\n")
                        answered.add(r.headers["x-warmroute-worker"])

            answered, headers = set(), {"Authorization": f"Bearer {keys['api-key']}"}
            async with aiohttp.ClientSession(headers=headers, raise_for_status=True) as session:
                await asyncio.gather(upgrade, *(client(session, router) for router in routers * 2))
                assert {name in old for name in answered} == {True, False}
                for router in routers:
                    token = {"Authorization": f"Bearer {keys['admin-token']}"}
                    async with session.get(
                        f"http://{router}:8001/api/tokenizers", headers=token
                    ) as r:
                        (tokenizer,) = (await r.json())["tokenizers"]
                        assert tokenizer["status"].startswith("local tokens")

        kube.inside(scenario)
        assert [exits(release, pod) for pod in old] == [["0"], ["0"]]
        assert release.addresses("router") == routers

        leaving = next(iter(release.pods("router")))

        async def stream_while_a_router_leaves():
            url, key = f"http://{routers[0]}:8000/v1/completions", {"x-api-key": keys["api-key"]}
            async with aiohttp.ClientSession(raise_for_status=True) as session:
                response = await session.post(url, json=body | {"max_tokens": 2000}, headers=key)
                release.kubectl("delete", "pod", leaving, "--wait=false")
                assert (await response.text()).endswith("data: [DONE]\n\n")

        kube.inside(stream_while_a_router_leaves)
        assert wait_for(lambda: exits(release, leaving)) == ["0"]


def exits(release, pod):
    file = release.folder / pod / "exits"
    return file.read_text().split() if file.exists() else []


def test_ipv6_tls_and_secrets_of_ones_own(kube, tmp_path):
    """The Secret is made as docs/kubernetes.md tells users of GitOps to make it."""
    release = Release(kube)
    name = 'a "model" with $(ADMIN_TOKEN), $$ and é: #1'
    values = (
        SIMULATED,
        {"ipFamily": "IPv6", "models": {"sim": {"replicas": 1, "servedNames": [name]}}},
        {"router": {"replicas": 1, "tls": {"existingSecret": "tls"}}},
    )
    guide = (ROOT / "docs/kubernetes.md").read_text()
    script = re.search(r"^fresh\(\).*?^END$", guide, re.S | re.M)[0]
    kube.run(
        "sh", "-ec", re.sub(r"(?<=-n )warmroute|warmroute(?=\.svc)", release.namespace, script)
    )
    tenants = '--from-literal=json={"ci": {"keys": ["sk-ci"]}}'
    release.kubectl("create", "secret", "generic", "tenants", tenants)
    own = {
        "existingSecret": "warmroute-keys",
        "from": {"tenants": {"name": "tenants", "key": "json"}},
    }
    cert, key = make_certificate(tmp_path)
    release.kubectl("create", "secret", "tls", "tls", f"--cert={cert}", f"--key={key}")

    with release.node("IPv6"):
        release.apply("install", *values, {"secrets": own}, wait=True)
        passed, log = release.test()
        assert passed, log
        assert f"ok: {name} answers" in log
        assert "ok: the index answers" in log
        (router,) = release.addresses("router")

        async def scenario():
            url, tenant = f"https://[{router}]:8000/v1/models", {"x-api-key": "sk-ci"}
            async with aiohttp.ClientSession() as session:
                response = await session.get(url, headers=tenant, ssl=False)
                assert [card["id"] for card in (await response.json())["data"]] == [name]

        kube.inside(scenario)

        # The same check must fail, and say why, once a part is missing.
        release.kubectl("scale", "statefulset/warmroute-index", "--replicas=0")
        release.kubectl("wait", "--for=delete", "pod/warmroute-index-0", "--timeout=2m")
        env = json.loads((release.folder / "warmroute-test/env.json").read_text())
        (pod,) = release.pods("router")
        script = (CHART / "files/check.py").read_text()
        variables = [f"{name}={value}" for name, value in env.items()]
        result = release.exec(
            pod, "env", *variables, "PATIENCE_SECONDS=0", "python", "-c", script, check=False
        )
        assert result.returncode == 1
        assert "FAILED: the router cannot reach its index" in result.stderr
