"""Simulated workers as the pods of a Service. The real controller makes their EndpointSlices.

Use it from `kube.inside`. It reports for the pods what a kubelet would.
"""

import asyncio
import json
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace

from warmroute_bench.worker import SimWorker

PORT = 8000
_NODE = "scripted"


class Pods:
    def __init__(self, kube, namespace, tokenizer, config, stack):
        self.sims = {}
        self._kube, self._namespace, self._stack = kube, namespace, stack
        self._tokenizer, self._config = tokenizer, config

    async def kubectl(self, *arguments):
        """In a thread, so that the workers go on answering."""
        result = await asyncio.to_thread(self._kube.kubectl, *arguments, "-n", self._namespace)
        return result.stdout.strip()

    async def add(self, name, *addresses, ready=True):
        """Its worker listens on the first address."""
        config = replace(self._config, host=addresses[0], port=PORT, event_ports=(5557, 5558))
        self.sims[name] = await self._stack.enter_async_context(SimWorker(self._tokenizer, config))
        container = {"name": "vllm", "image": "vllm"}
        container["ports"] = [{"name": "api", "containerPort": PORT}]
        spec = {"nodeName": _NODE, "terminationGracePeriodSeconds": 600, "containers": [container]}
        metadata = {"name": name, "namespace": self._namespace, "labels": {"app": "vllm"}}
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}
        await asyncio.to_thread(self._kube.apply, pod)
        ips = [{"ip": address} for address in addresses]
        await self.report(name, ready, phase="Running", podIP=addresses[0], podIPs=ips)

    async def report(self, name, ready, **status):
        status["conditions"] = [{"type": "Ready", "status": str(ready)}]
        patch = json.dumps({"status": status})
        await self.kubectl("patch", "pod", name, "--subresource=status", "--patch", patch)

    async def terminate(self, name):
        """The pod stays, terminating, until `remove`."""
        await self.kubectl("delete", "pod", name, "--wait=false")

    async def remove(self, name):
        await self.sims[name].stop()
        await self.kubectl("delete", "pod", name, "--force")


@asynccontextmanager
async def vllm_service(kube, namespace, tokenizer, config):
    """A dual-stack Service named vllm, whose port `http` leads to its pods' port 8000."""
    spec = {"selector": {"app": "vllm"}, "ipFamilyPolicy": "RequireDualStack"}
    spec["ports"] = [{"name": "http", "port": 80, "targetPort": "api"}]
    metadata = {"name": "vllm", "namespace": namespace}
    kube.apply(
        # The controller leaves out pods whose node does not exist.
        {"apiVersion": "v1", "kind": "Node", "metadata": {"name": _NODE}},
        {"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": spec},
    )
    # No pod is admitted until the controller has made this.
    kube.kubectl("wait", "--for=create", "serviceaccount/default", "-n", namespace, "--timeout=2m")
    async with AsyncExitStack() as stack:
        yield Pods(kube, namespace, tokenizer, config, stack)
