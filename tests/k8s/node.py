"""Plays the scheduler, the kubelet and DNS for one namespace, so that its pods really run.

It is a process inside the cluster: `python -m tests.k8s.node NAMESPACE FOLDER SUBNET FAMILY`.
A Service's name leads to one of its pods, on the same port. It enforces no limit or policy.
"""

import asyncio
import base64
import json
import os
import ssl
import sys
from contextlib import suppress
from itertools import count
from pathlib import Path

import aiohttp
import yaml
from yarl import URL

from tests.k8s.sandbox import Sandbox, expand, shell

_POLL_SECONDS = 0.25


class Node:
    def __init__(self, api, namespace, folder, subnet, family):
        self._api, self._namespace, self._folder = api, namespace, folder
        self._subnet, self._family = subnet, family
        self._base = f"/api/v1/namespaces/{namespace}"
        self._hosts = folder / "hosts"
        self._leaving = {}
        self._numbers = count(2)

    async def run(self):
        self._hosts.touch()
        await shell(f"""
            ip link add name node{self._subnet} type bridge
            ip link set node{self._subnet} address 02:00:00:00:{self._subnet:02x}:01
            ip address add 10.78.{self._subnet}.1/24 dev node{self._subnet}
            ip address add fd78:{self._subnet}::1/64 dev node{self._subnet} nodad
            ip link set node{self._subnet} up""")
        await self._call("POST", "/api/v1/nodes", {"metadata": {"name": self._namespace}})
        async with asyncio.TaskGroup() as tasks:
            while True:
                pods = (await self._call("GET", f"{self._base}/pods"))["items"]
                staying = {
                    pod["metadata"]["uid"]: pod
                    for pod in pods
                    if "deletionTimestamp" not in pod["metadata"]
                }
                for uid in staying.keys() - self._leaving.keys():
                    self._leaving[uid] = asyncio.Event()
                    tasks.create_task(self._run_pod(staying[uid], self._leaving[uid]))
                for uid in self._leaving.keys() - staying.keys():
                    self._leaving[uid].set()
                await self._write_hosts()
                await asyncio.sleep(_POLL_SECONDS)

    async def _call(self, method, path, body=None):
        kind = "merge-patch+json" if method == "PATCH" else "json"
        options = {"data": json.dumps(body), "headers": {"Content-Type": f"application/{kind}"}}
        async with self._api.request(method, path, **options if body else {}) as response:
            if response.status not in (200, 201, 404, 409):
                raise RuntimeError(await response.text())
            return await response.json()

    async def _write_hosts(self):
        path = f"/apis/discovery.k8s.io/v1/namespaces/{self._namespace}/endpointslices"
        lines = ["127.0.0.1 localhost"]
        for piece in (await self._call("GET", path))["items"]:
            service = piece["metadata"]["labels"]["kubernetes.io/service-name"]
            name = f"{service}.{self._namespace}.svc"
            ready = [each for each in piece["endpoints"] or () if each["conditions"]["ready"]]
            lines += [f"{each['addresses'][0]} {name}" for each in ready[:1]]
            lines += [
                f"{e['addresses'][0]} {e['hostname']}.{name}" for e in ready if "hostname" in e
            ]
        # In place and in one write, since the pods have this very file mounted.
        with self._hosts.open("r+b", buffering=0) as file:
            file.write("\n".join([*lines, ""]).ljust(4096, "\n").encode())

    async def _run_pod(self, pod, leaving):
        name, spec = pod["metadata"]["name"], pod["spec"]
        path = f"{self._base}/pods/{name}"
        (folder := self._folder / name).mkdir(exist_ok=True)
        # A test may choose the address of the next pod of this name.
        chosen = folder / "number"
        number = int(chosen.read_text()) if chosen.exists() else next(self._numbers)
        ip = {"IPv4": "10.78.{}.{}", "IPv6": "fd78:{}::{}"}[self._family]
        ip = ip.format(self._subnet, number)
        binding = {"metadata": {"name": name}, "target": {"name": self._namespace}}
        if (await self._call("POST", f"{path}/binding", binding))["status"] != "Success":
            return  # It was deleted first.

        async def report(phase, ready=False):
            conditions = [{"type": "Ready", "status": str(ready)}]
            status = {"phase": phase, "podIP": ip, "podIPs": [{"ip": ip}], "conditions": conditions}
            await self._call("PATCH", f"{path}/status", {"status": status})

        volumes = {
            volume["name"]: await self._volume(volume, folder / "volumes" / volume["name"], spec)
            for volume in spec.get("volumes", ())
        }
        for each in (*spec.get("initContainers", ()), *spec["containers"]):
            for mount in each.setdefault("volumeMounts", []):
                mount["mountPath"] = mount["mountPath"].replace("/var/run/", "/run/")
        sandbox = Sandbox(folder, spec, volumes, {"/etc/hosts": self._hosts})
        await sandbox.connect(f"node{self._subnet}", self._subnet, number)
        for container in spec.get("initContainers", ()):
            if await (await sandbox.start(container, {})).wait():
                raise RuntimeError(f"an init container of {name} failed")
        (container,) = spec["containers"]
        env = await self._env(container, {"metadata.name": name, "status.podIP": ip})
        while not leaving.is_set():
            process = await sandbox.start(container, env)
            await report("Running", ready := False)
            while process.returncode is None and not leaving.is_set():
                if ready != (ready := await self._ready(sandbox, container, ip, ready)):
                    await report("Running", ready)
                await asyncio.sleep(4 * _POLL_SECONDS if ready else _POLL_SECONDS)
            if leaving.is_set():
                await _stop(sandbox, process, container, spec["terminationGracePeriodSeconds"])
            elif spec["restartPolicy"] == "Never":
                await report("Failed" if process.returncode else "Succeeded")
                await leaving.wait()
            with (folder / "exits").open("a") as exits:
                print(process.returncode, file=exits)
        await sandbox.close()
        now = {"gracePeriodSeconds": 0, "preconditions": {"uid": pod["metadata"]["uid"]}}
        await self._call("DELETE", path, now)

    async def _ready(self, sandbox, container, ip, was_ready):
        """All three probes must pass once. After that, only an end of the process counts."""
        if was_ready:
            return True
        ports = {port["name"]: port["containerPort"] for port in container.get("ports", ())}
        for kind in ("startupProbe", "livenessProbe", "readinessProbe"):
            probe = container.get(kind, {})
            try:
                if "exec" in probe and not await sandbox.succeeds(probe["exec"]["command"]):
                    return False
                if get := probe.get("httpGet"):
                    url = URL.build(scheme=get["scheme"].lower(), host=ip, port=ports[get["port"]])
                    async with (
                        aiohttp.ClientSession(raise_for_status=True) as session,
                        session.get(url.with_path(get["path"]), ssl=False),
                    ):
                        pass
            except (aiohttp.ClientError, OSError):
                return False
        return True

    async def _secret(self, name):
        data = (await self._call("GET", f"{self._base}/secrets/{name}"))["data"]
        return {key: base64.b64decode(value).decode() for key, value in data.items()}

    async def _env(self, container, fields):
        env = {}
        for item in container.get("env", ()):
            source = item.get("valueFrom", {})
            if reference := source.get("secretKeyRef"):
                secret = await self._secret(reference["name"])
                if reference["key"] in secret or not reference.get("optional"):
                    env[item["name"]] = secret[reference["key"]]
            elif source:
                env[item["name"]] = fields[source["fieldRef"]["fieldPath"]]
            else:
                env[item["name"]] = expand(item["value"], env)
        return env

    async def _volume(self, volume, folder, spec):
        folder.mkdir(parents=True)
        files = {}
        if source := volume.get("configMap"):
            files = (await self._call("GET", f"{self._base}/configmaps/{source['name']}"))["data"]
        elif source := volume.get("secret"):
            files = await self._secret(source["secretName"])
        elif "projected" in volume:
            path = f"{self._base}/serviceaccounts/{spec['serviceAccountName']}/token"
            token = (await self._call("POST", path, {"spec": {}}))["status"]["token"]
            files = (await self._call("GET", f"{self._base}/configmaps/kube-root-ca.crt"))["data"]
            files |= {"token": token, "namespace": self._namespace}
        for name, text in files.items():
            (folder / name).write_text(text)
        return folder


async def _stop(sandbox, process, container, grace_seconds):
    with suppress(TimeoutError):
        async with asyncio.timeout(grace_seconds):
            if hook := container.get("lifecycle"):
                await asyncio.sleep(hook["preStop"]["sleep"]["seconds"])
            if process.returncode is None:
                sandbox.terminate()
            await process.wait()


async def main(namespace, folder, subnet, family):
    config = yaml.safe_load(Path(os.environ["KUBECONFIG"]).read_text())
    cluster = config["clusters"][0]["cluster"]
    tls = ssl.create_default_context(cafile=cluster["certificate-authority"])
    async with aiohttp.ClientSession(
        cluster["server"],
        connector=aiohttp.TCPConnector(ssl=tls),
        headers={"Authorization": f"Bearer {config['users'][0]['user']['token']}"},
    ) as api:
        await Node(api, namespace, Path(folder), int(subnet), family).run()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
