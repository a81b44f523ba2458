"""Discovery against a real API server and the real EndpointSlice controller."""

import asyncio
import base64
import json
import os
from collections import Counter
from contextlib import aclosing, asynccontextmanager
from dataclasses import replace
from itertools import count
from pathlib import Path

import aiohttp

from tests.k8s.pods import PORT, vllm_service
from tests.support.cluster import CHAT, INSTANT, chat, router_for, sim_workers, text, until
from tests.support.command import ANY_PORTS, COMMAND, read_until, run, started
from tests.support.pool import valkey
from warmroute.discovery import kubernetes, slices
from warmroute.discovery.source import parse_source
from warmroute_bench.worker import WorkerConfig

CHART = Path(__file__).parents[2] / "helm/warmroute"
PATIENCE = 180


class RouterPod:
    """The chart's router container as a process, with the pod's own address and token."""

    def __init__(self, kube, namespace, folder, address, http):
        spec = kube.get("deployment", "warmroute", "-n", namespace)["spec"]["template"]["spec"]
        (container,) = spec["containers"]
        self.account, self.folder = spec["serviceAccountName"], folder
        self.env = {item["name"]: self._value(kube, namespace, item) for item in container["env"]}
        self.url, self.log = f"http://{address}:8000", folder / "log"
        self._admin_url, self._http, self._kube = f"http://{address}:8001", http, kube
        self.process = None
        self._prefix = kube.as_pod(namespace, self.account, folder)
        (mount,) = [each for each in container["volumeMounts"] if each["name"] == "config"]
        for name, content in kube.get("configmap", "warmroute", "-n", namespace)["data"].items():
            (folder / name).write_text(content)
        self._arguments = [
            word.replace(mount["mountPath"] + "/", f"{folder}/").replace("0.0.0.0", address)
            for word in container["args"]
        ]

    @staticmethod
    def _value(kube, namespace, item):
        if "value" in item:
            return item["value"]
        reference = item["valueFrom"]["secretKeyRef"]
        secret = kube.get("secret", reference["name"], "-n", namespace)["data"]
        return base64.b64decode(secret.get(reference["key"], "")).decode()

    async def start(self):
        env = [f"{name}={value}" for name, value in self.env.items()]
        command = (*self._prefix, *env, *COMMAND, *self._arguments)
        self.process = self._kube.start(*command, log=self.log)
        async with asyncio.timeout(PATIENCE):
            while not await self.is_ready():
                assert self.process.poll() is None, self.log.read_text()
                await asyncio.sleep(0.2)

    async def is_ready(self):
        try:
            async with self._http.get(self.url + "/ready") as response:
                return response.ok
        except aiohttp.ClientConnectorError:
            return False

    async def state(self):
        headers = {"Authorization": f"Bearer {self.env['WARMROUTE_ADMIN_TOKEN']}"}
        async with self._http.get(self._admin_url + "/api/workers", headers=headers) as response:
            return await response.json()

    async def until(self, condition):
        deadline = asyncio.get_running_loop().time() + PATIENCE
        while not condition(state := await self.state()):
            assert asyncio.get_running_loop().time() < deadline, f"{state}\n{self.log.read_text()}"
            await asyncio.sleep(0.1)

    async def has(self, *serving, draining=()):
        wanted = {(name, "up", name in draining) for name in (*serving, *draining)}
        await self.until(
            lambda state: (
                {(w["name"], w["health"], w["draining"]) for w in state["workers"]} == wanted
            )
        )


class Traffic:
    """Streamed conversations, spread over `routers`. No request is tried twice."""

    def __init__(self, http, routers, key):
        self.answers, self.failures, self.routers = Counter(), [], routers
        self._http, self._headers = http, {"Authorization": f"Bearer {key}"}
        self._seeds = count()

    def open(self, router, body):
        return self._http.post(
            router.url + CHAT, json=body | {"stream": True}, headers=self._headers
        )

    async def converse(self):
        for seed in self._seeds:
            turns = [text(400, seed)]
            for turn in range(4):
                router = self.routers[(seed + turn) % len(self.routers)]
                try:
                    async with self.open(router, chat(*turns, max_tokens=20)) as response:
                        body = await response.read()
                    if body.endswith(b"data: [DONE]\n\n") and b'"error":' not in body:
                        self.answers[response.headers["x-warmroute-worker"]] += 1
                    else:
                        self.failures.append((response.status, body[-300:]))
                except aiohttp.ClientError as error:
                    self.failures.append(error)
                turns += ["Yes", "Go on"]
                await asyncio.sleep(0.1)

    async def reaches(self, *names):
        before = self.answers.copy()
        await until(lambda: all(self.answers[n] > before[n] + 2 for n in names), PATIENCE)

    @asynccontextmanager
    async def flowing(self):
        async with asyncio.TaskGroup() as group:
            clients = [group.create_task(self.converse()) for _ in range(6)]
            yield
            for client in clients:
                client.cancel()


def test_the_charts_routers_follow_workers_without_a_failed_request(kube, tokenizer, tmp_path):
    ours, theirs = kube.namespace("restricted"), kube.namespace()

    async def scenario():
        with valkey() as store:
            values = {
                "router": {
                    "image": {"repository": "warmroute"},
                    "discover": [f"kubernetes://{theirs}/vllm:http"],
                },
                "index": {"mode": "existing"},
                "secrets": {"workerKey": "worker-key", "indexUrl": store.url},
            }
            kube.helm("install", "warmroute", CHART, "-n", ours, "-f-", input=json.dumps(values))
            config = WorkerConfig(api_key="worker-key")
            async with (
                vllm_service(kube, theirs, tokenizer, config) as pods,
                aiohttp.ClientSession() as http,
            ):
                routers = [
                    RouterPod(kube, ours, tmp_path / str(n), f"10.77.1.{n}", http) for n in (1, 2)
                ]
                try:
                    await follow(pods, list(routers), http)
                finally:
                    for router in filter(lambda router: router.process, routers):
                        router.process.kill()

    async def follow(pods, routers, http):
        async def all_have(*names, **options):
            for router in routers:
                await router.has(*names, **options)

        account = f"--as=system:serviceaccount:{ours}:{routers[0].account}"
        for denied in ("list pods", "get secrets", "update endpointslices"):
            answer = kube.kubectl(
                "auth", "can-i", *denied.split(), account, "-n", theirs, check=False
            )
            assert answer.stdout.strip() == "no"
        # The first router's token ends with this Secret.
        kube.kubectl("create", "secret", "generic", "lease", "-n", ours)
        bound = ("--bound-object-kind=Secret", "--bound-object-name=lease")
        token = kube.kubectl("create", "token", routers[0].account, *bound, "-n", ours).stdout
        (routers[0].folder / "token").write_text(token)

        # They are ready before there is any worker.
        await asyncio.gather(*(router.start() for router in routers))
        await pods.add("a", "10.77.2.1")
        await all_have("a")
        traffic = Traffic(http, routers, routers[0].env["WARMROUTE_API_KEYS"])

        async with traffic.flowing():
            await pods.add("b", "10.77.2.2", "fd77::2:2", ready=False)
            await pods.add("c", "fd77::2:3", ready=False)
            await pods.add("loading", "10.77.2.4", ready=False)
            await traffic.reaches("a")

            # This stream is held up until every router knows that its pod is terminating.
            stream = await traffic.open(routers[1], chat("Hi", max_tokens=300))
            pods.sims["a"].faults.freeze = True
            long_answer = asyncio.create_task(stream.read())
            await asyncio.gather(pods.report("b", ready=True), pods.report("c", ready=True))
            await all_have("a", "b", "c")
            await pods.terminate("a")
            await all_have("b", "c", draining=["a"])
            assert not long_answer.done()
            pods.sims["a"].faults.freeze = False
            assert (await long_answer).endswith(b"data: [DONE]\n\n")
            await all_have("b", "c")
            await pods.remove("a")
            await traffic.reaches("b", "c")

            await pods.report("b", ready=False)
            await all_have("c", draining=["b"])
            await pods.report("b", ready=True)
            await all_have("b", "c")

            # The controller is slow to make the slices again, and no worker leaves meanwhile.
            with kube.controllers_frozen():
                await pods.kubectl("delete", "endpointslices", "--all")
                for router in routers:
                    await router.until(lambda state: state["discovery"][0]["problem"])
                await asyncio.sleep(2 * slices._GRACE_SECONDS)
                for router in routers:
                    assert (await router.state())["discovery"][0]["workers"] == 2
                await traffic.reaches("b", "c")
            # Both families are back before the API server's crash can hold the controller up.
            while len((await pods.kubectl("get", "endpointslices", "-oname")).split()) < 2:
                await asyncio.sleep(0.2)
            for router in routers:
                await router.until(lambda state: not state["discovery"][0]["problem"])

            (routers[0].folder / "token").write_text(kube.token(ours, routers[0].account))
            await asyncio.to_thread(kube.kubectl, "delete", "secret", "lease", "-n", ours)
            kube.stop_api_server()
            try:
                for router in routers:
                    await router.until(lambda state: state["discovery"][0]["problem"])
                    assert await router.is_ready()
                await traffic.reaches("b", "c")
            finally:
                await asyncio.to_thread(kube.start_api_server)
            await pods.add("d", "10.77.2.1")
            await pods.terminate("c")
            await all_have("b", "d")
            await pods.remove("c")
            await traffic.reaches("b", "d")

            # A router's own rollout: clients go on using it until its Service has dropped it.
            leaving = routers[1]
            leaving.process.terminate()
            while await leaving.is_ready():
                await asyncio.sleep(0.05)
            await asyncio.sleep(1)
            routers.remove(leaving)
            await until(lambda: leaving.process.poll() is not None, PATIENCE)
            assert leaving.process.returncode == 0
            await traffic.reaches("b", "d")
        assert traffic.failures == []
        assert set(traffic.answers) == set("abcd")
        print(f"answers by worker: {dict(traffic.answers)}", flush=True)
        for router in (*routers, leaving):
            lines = [json.loads(line) for line in router.log.read_text().splitlines()]
            assert [line for line in lines if line["level"] == "error"] == []

    kube.inside(scenario)


def endpoint_slice(namespace, name, *numbers):
    labels = {"kubernetes.io/service-name": "vllm"}
    return {
        "apiVersion": "discovery.k8s.io/v1",
        "kind": "EndpointSlice",
        "metadata": {"name": name, "namespace": namespace, "labels": labels},
        "addressType": "IPv4",
        "ports": [{"name": "http", "port": PORT}],
        "endpoints": [
            {
                "addresses": [f"10.77.{100 + n // 250}.{1 + n % 250}"],
                "targetRef": {"kind": "Pod", "name": f"{name}-{n}", "uid": f"{n:036}"},
            }
            for n in numbers
        ],
    }


def test_an_expired_watch_is_followed_by_a_list_that_replaces_all(kube):
    namespace = kube.namespace()
    kube.apply(endpoint_slice(namespace, "old", 1))

    async def scenario():
        os.environ["KUBECONFIG"] = str(kube.kubeconfig)
        kubernetes._WATCH_SECONDS = 1
        lists, real_list = [], kubernetes._Service.list
        kubernetes._Service.list = lambda self: lists.append(self) or real_list(self)
        source = parse_source(f"kubernetes://{namespace}/vllm")
        async with aclosing(kubernetes.listings(source)) as listings:

            async def names():
                return [endpoint.name for endpoint in (await anext(listings)).endpoints]

            assert await names() == ["old-1"]
            # A server that has restarted has no history, so it refuses the watch with 410.
            kube.kubectl("delete", "endpointslice", "old", "-n", namespace)
            kube.apply(endpoint_slice(namespace, "new", 2))
            kube.restart_api_server()
            listing = await anext(listings)
            assert [endpoint.name for endpoint in listing.endpoints] == ["new-2"]
            assert [endpoint.name for endpoint in listing.orphans] == ["old-1"]
            assert len(lists) == 2

            # Watches that merely end are resumed. The largest slice there can be is one line.
            waiting = asyncio.create_task(names())
            await asyncio.sleep(3)
            largest = json.dumps(endpoint_slice(namespace, "large", *range(1000, 2000)))
            await asyncio.to_thread(kube.kubectl, "create", "-f-", input=largest)
            assert len(await waiting) == 1001
            assert len(lists) == 2

    kube.inside(scenario)


def test_a_new_pod_with_an_old_name_and_address_starts_with_an_empty_cache(kube, tokenizer):
    namespace = kube.namespace()

    async def scenario():
        os.environ["KUBECONFIG"] = str(kube.kubeconfig)
        async with (
            vllm_service(kube, namespace, tokenizer, INSTANT) as pods,
            router_for([], discover=[f"kubernetes://{namespace}/vllm"]) as router,
        ):
            seen, body = set(), chat(text(1000))
            for _ in range(2):
                await pods.add("vllm-0", "10.77.3.1")
                await until(lambda: {w for w in router.workers if not w.problem} - seen, PATIENCE)
                seen.update(router.workers)
                first, second = await router.post(body), await router.post(body)
                assert first.headers["x-warmroute-worker"] == "vllm-0"
                assert first.predicted == first.cached == 0
                assert second.predicted == second.cached > 900
                await router.settle()
                await pods.remove("vllm-0")

    kube.inside(scenario)


def test_doctor_names_what_is_wrong_and_checks_what_it_finds(kube, tokenizer, tmp_path):
    namespace = kube.namespace()

    async def scenario():
        async with vllm_service(kube, namespace, tokenizer, INSTANT) as pods:
            await pods.add("a", "10.77.4.1")
            await pods.add("b", "10.77.4.2", ready=False)
            while "10.77.4.2" not in await pods.kubectl("get", "endpointslices"):
                await asyncio.sleep(0.2)
            source = f"kubernetes://{namespace}/vllm"
            status, output = await run("doctor", "--discover", source, env=kube.env)
            assert status == 0, output
            assert "KV events arrive" in output and "b is not ready" in output

            wrong = [f"--discover={source}{end}" for end in (":web", ":80", "-x")]
            status, output = await run("doctor", *wrong, env=kube.env)
            assert status == 1
            for port in ("web", "80"):
                assert f"has no port {port}; its pods' ports are: http 8000" in output
            assert "no Service named vllm-x" in output

            command = (*kube.as_pod(namespace, "default", tmp_path), *COMMAND)
            status, output = await run("doctor", "--discover", source, command=command)
            assert status == 1
            assert "answered 403" in output and f"It needs a Role in {namespace}" in output
            rule = ("--verb=list", "--resource=endpointslices")
            await pods.kubectl("create", "role", "lister", *rule)
            subject = f"--serviceaccount={namespace}:default"
            await pods.kubectl("create", "rolebinding", "lister", "--role=lister", subject)
            assert "cannot watch" in (await run("doctor", "--discover", source, command=command))[1]
            (tmp_path / "token").write_text("stale")
            assert "answered 401" in (await run("doctor", "--discover", source, command=command))[1]

    kube.inside(scenario)


def test_a_name_is_followed_through_the_systems_resolver(kube, tokenizer, tmp_path):
    """The router has a hosts file of its own. Behind that, no name server can be reached."""
    hosts = tmp_path / "hosts"
    mount = ("unshare", "--mount", "sh", "-c", 'mount --bind "$0" /etc/hosts && exec "$@"', hosts)

    async def scenario():
        addresses = ("10.77.5.1", "10.77.5.2", "fd77::5:3")
        configs = [replace(INSTANT, host=address, port=PORT) for address in addresses]
        hosts.write_text("10.77.5.1 vllm.test\n10.77.5.2 vllm.test\n")
        arguments = ("serve", "--discover", f"dns://vllm.test:{PORT}", *ANY_PORTS)
        async with (
            sim_workers(tokenizer, *configs) as sims,
            started(*arguments, command=(*mount, *COMMAND), env={"RESOLV_MULTI": "on"}) as process,
            aiohttp.ClientSession() as http,
        ):
            admin_url = (await read_until(process, r"admin on (\S+)"))[1]

            async def has(*wanted):
                async with asyncio.timeout(PATIENCE):
                    while True:
                        state = await (await http.get(admin_url + "/api/workers")).json()
                        found = {(w["url"], w["health"]) for w in state["workers"]}
                        if found == {(sim.url, "up") for sim in wanted}:
                            return
                        await asyncio.sleep(0.2)

            await has(*sims[:2])
            hosts.write_text("fd77::5:3 vllm.test\n")
            await has(sims[2])
            hosts.write_text("")
            await read_until(process, "DNS does not answer")
            await has(sims[2])
            process.terminate()
            await process.wait()

    kube.inside(scenario)


def test_two_processes_follow_pods_and_listen_on_both_families(kube, tokenizer):
    namespace = kube.namespace()
    arguments = ("--discover", f"kubernetes://{namespace}/vllm", "--processes=2", "--host=::")

    async def scenario():
        async with (
            vllm_service(kube, namespace, tokenizer, INSTANT) as pods,
            started("serve", *arguments, *ANY_PORTS, env=kube.env) as process,
            aiohttp.ClientSession(connector=aiohttp.TCPConnector(force_close=True)) as http,
        ):
            port = (await read_until(process, r"serving on \S+:(\d+),"))[1]
            await pods.add("a", "10.77.6.1")
            await read_until(process, r"(?s)( a \S+ is up.*){2}")
            for host in ("10.77.6.2", "[fd77::6:2]") * 10:
                async with http.post(f"http://{host}:{port}{CHAT}", json=chat("Hi")) as response:
                    assert (response.status, response.headers["x-warmroute-worker"]) == (200, "a")
            await pods.terminate("a")
            await read_until(process, r"(?s)( a \S+ is removed.*){2}")

    kube.inside(scenario)
