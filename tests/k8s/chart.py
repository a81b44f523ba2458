"""Renders and installs the Helm chart."""

import base64
import json
import subprocess
import sys
from contextlib import contextmanager
from itertools import count

import yaml

from tests.k8s.sandbox import ROOT, enter
from tests.support.kubernetes import tool
from tests.support.pool import wait_for

CHART = ROOT / "helm/warmroute"
SIMULATED = ROOT / "deploy/values-simulated.yaml"
EXAMPLES = {path.stem.removesuffix("-values"): path for path in sorted(CHART.glob("ci/*.yaml"))}
EXAMPLES["simulated"] = SIMULATED
IMAGES = {
    "router": {"image": {"repository": "warmroute"}},
    "worker": {"image": {"repository": "warmroute-vllm"}},
}
MODEL = {"models": {"main": {"model": "org/model"}}}

_subnets = count(1)


def merged(*layers):
    result = {}
    for layer in layers:
        for key, value in layer.items():
            both = isinstance(value, dict) and isinstance(result.get(key), dict)
            result[key] = merged(result[key], value) if both else value
    return result


def values_text(layers):
    """Each layer is a dict or a file, and lies over the images' names and the layers before."""
    layers = [
        each if isinstance(each, dict) else yaml.safe_load(each.read_text()) for each in layers
    ]
    return json.dumps(merged(IMAGES, *layers), ensure_ascii=False)


def template(*layers, release="warmroute", namespace="ns"):
    command = [tool("helm"), "template", release, CHART, "-n", namespace, "--values=-"]
    return subprocess.run(command, input=values_text(layers), capture_output=True, text=True)


def render(*layers, **options):
    """The objects, by kind and name."""
    result = template(*layers, **options)
    assert result.returncode == 0, result.stderr
    objects = list(filter(None, yaml.load_all(result.stdout, yaml.CSafeLoader)))
    return {(each["kind"], each["metadata"]["name"]): each for each in objects}


def pod_of(workload):
    return workload["spec"].get("template", workload)


def container_of(workload):
    return pod_of(workload)["spec"]["containers"][0]


def decoded(secret):
    return {key: base64.b64decode(value).decode() for key, value in secret["data"].items()}


class Release:
    """One named warmroute, alone in a namespace that enforces the restricted level."""

    def __init__(self, kube):
        self.kube = kube
        self.namespace = kube.namespace("restricted")
        self.folder = kube.folder / self.namespace
        self.folder.mkdir()

    def helm(self, verb, *flags, **options):
        return self.kube.helm(verb, "warmroute", *flags, "-n", self.namespace, **options)

    def kubectl(self, *arguments, **options):
        return self.kube.kubectl(*arguments, "-n", self.namespace, **options)

    def get(self, *arguments):
        return self.kube.get(*arguments, "-n", self.namespace)

    def apply(self, verb, *layers, wait=False, flags=()):
        flags = [*flags, "--wait", "--timeout=8m"] if wait else flags
        return self.helm(verb, CHART, "--values=-", *flags, input=values_text(layers))

    def secrets(self):
        return decoded(self.get("secret", "warmroute"))

    def pods(self, component=None):
        selector = "app.kubernetes.io/component" + (f"={component}" if component else "")
        pods = self.get("pods", "--selector", selector)["items"]
        return {p["metadata"]["name"]: p for p in pods if "deletionTimestamp" not in p["metadata"]}

    def addresses(self, component):
        return [pod["status"]["podIP"] for pod in self.pods(component).values()]

    def wait_for_pods(self, number):
        wait_for(lambda: len(self.pods()) == number, 120)

    @contextmanager
    def node(self, family="IPv4"):
        """Runs the namespace's pods meanwhile. A failure shows their logs."""
        arguments = (self.namespace, self.folder, next(_subnets), family)
        command = ("env", f"PYTHONPATH={ROOT}", sys.executable, "-m", "tests.k8s.node", *arguments)
        (self.folder / "node").mkdir()
        process = self.kube.start(*command, log=self.folder / "node/log")
        try:
            yield self
        except BaseException:
            for log in sorted(self.folder.glob("*/log")):
                print(f"--- {log.parent.name}\n{log.read_text(errors='replace')[-5000:]}")
            raise
        finally:
            process.kill()
            process.wait()

    def log(self, pod):
        return (self.folder / pod / "log").read_text(errors="replace")

    def exec(self, pod, *command, **options):
        """As `kubectl exec` would."""
        env = json.loads((self.folder / pod / "env.json").read_text())
        inside = [*enter(self.folder / pod), "env", "--ignore-environment"]
        return self.kube.run(*inside, *(f"{k}={v}" for k, v in env.items()), *command, **options)

    def test(self):
        """Runs `helm test`. Returns whether it passed, and its pod's log."""
        (self.folder / "warmroute-test/log").unlink(missing_ok=True)
        result = self.helm("test", "--timeout=8m", check=False)
        return result.returncode == 0, self.log("warmroute-test")
