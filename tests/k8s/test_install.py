"""Each example through install, upgrade and uninstall, on a real control plane."""

import pytest

from tests.k8s.chart import EXAMPLES, MODEL, Release
from tests.support.pool import wait_for

# Routers, Valkey servers and workers. An autoscaled Deployment starts with one pod.
PODS = {"existing": 2 + 1, "full": 2 + 2 + 2, "fleet": 2 + 4 + 3, "simulated": 2 + 1 + 3}
CUSTOM = {
    "ServiceMonitor": "monitoring.coreos.com/v1",
    "PrometheusRule": "monitoring.coreos.com/v1",
    "ScaledObject": "keda.sh/v1alpha1",
    "HTTPRoute": "gateway.networking.k8s.io/v1",
}
KINDS = ",".join(
    [
        "deployments,statefulsets,services,secrets,configmaps,serviceaccounts,roles,rolebindings",
        "networkpolicies,poddisruptionbudgets,horizontalpodautoscalers,ingresses",
        *CUSTOM,
    ]
)


def definition(kind, api_version):
    """It takes any fields, so these kinds are not checked against their projects' schemas."""
    group, version = api_version.split("/")
    plural = f"{kind.lower()}s"
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {
            "name": f"{plural}.{group}",
            "annotations": {"api-approved.kubernetes.io": "unapproved, for tests"},
        },
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
        },
    }


@pytest.fixture(scope="module", autouse=True)
def what_the_examples_expect(kube):
    kube.apply(
        *(definition(*each) for each in CUSTOM.items()),
        {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "llm"}},
        {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "handler": "nvidia"}
        | {"metadata": {"name": "nvidia"}},
    )
    kube.kubectl("wait", "--for=condition=Established", "crd", "--all", "--timeout=2m")


def workloads(release):
    items = release.get("deployments,statefulsets")["items"]
    return {each["metadata"]["name"]: each["spec"]["template"] for each in items}


@pytest.mark.parametrize("example", EXAMPLES)
def test_install_upgrade_and_uninstall(kube, example):
    release = Release(kube)
    installed = release.apply("install", EXAMPLES[example])
    assert "Warning" not in installed.stderr  # Of Pod Security, or of a field that is unknown.
    # The controllers can create these only if they meet the restricted level.
    release.wait_for_pods(PODS[example])
    hook = release.kube.helm("get", "hooks", "warmroute", "-n", release.namespace).stdout
    release.kubectl("create", "--dry-run=server", "--filename=-", input=hook)

    secrets, before = release.secrets(), workloads(release)
    assert [value for value in secrets.values() if value in installed.stdout] == []
    release.apply("upgrade", EXAMPLES[example], {"router": {"settings": {"max_hold": 5}}})
    assert release.secrets() == secrets
    assert [name for name, pod in workloads(release).items() if pod != before[name]] == [
        "warmroute"
    ]

    release.helm("uninstall")
    for namespace in (release.namespace, "llm"):
        left = kube.get(KINDS, "-n", namespace, "--selector=app.kubernetes.io/name=warmroute")
        assert left["items"] == []
    wait_for(lambda: not release.pods())


def test_the_namespace_refuses_a_pod_below_the_restricted_level(kube):
    values = {"valkey": {"securityContext": {"allowPrivilegeEscalation": True}}}
    release = Release(kube)
    assert "would violate PodSecurity" in release.apply("install", MODEL, values).stderr
    release.wait_for_pods(4)
    assert not release.pods("index")


def test_a_secret_is_rotated_alone_and_then_kept(kube):
    release = Release(kube)
    release.apply("install", MODEL, {"secrets": {"adminToken": "chosen"}})
    first = release.secrets()
    assert first["admin-token"] == "chosen"

    remove = '[{"op": "remove", "path": "/data/api-key"}]'
    release.kubectl("patch", "secret", "warmroute", "--type=json", "--patch", remove)
    # A StatefulSet has few fields that may change, so switching the pool's mode is a test too.
    scaled = {"pool": {"mode": "cluster"}, "worker": {"autoscaling": {"mode": "hpa"}}}
    release.apply("upgrade", MODEL, scaled)
    second = release.secrets()
    assert [key for key in first if first[key] != second[key]] == ["api-key"]

    with pytest.raises(RuntimeError, match=r"secrets\.existingSecret: .* would delete"):
        release.apply("upgrade", MODEL, {"secrets": {"existingSecret": "warmroute"}})


def test_a_secret_of_ones_own_without_a_key_is_refused(kube):
    release = Release(kube)
    literals = ("--from-literal=api-key=", "--from-literal=other=sk-1")
    release.kubectl("create", "secret", "generic", "mine", *literals)
    with pytest.raises(RuntimeError, match="api-key in the Secret mine holds no key"):
        release.apply("install", MODEL, {"secrets": {"existingSecret": "mine"}})
    other = {"secrets": {"from": {"apiKey": {"name": "mine", "key": "other"}}}}
    release.apply("install", MODEL, other, flags=["--dry-run=server"])


def test_the_account_may_only_read_endpoint_slices(kube):
    release = Release(kube)
    release.apply("install", EXAMPLES["existing"])

    def rights(account, namespace):
        user = f"--as=system:serviceaccount:{release.namespace}:{account}"
        lines = kube.kubectl("auth", "can-i", "--list", user, "-n", namespace).stdout.splitlines()
        return {" ".join(line.split()) for line in lines}

    assert rights("warmroute", "llm") - rights("default", "llm") == {
        "endpointslices.discovery.k8s.io [] [] [get list watch]"
    }
    assert rights("warmroute", release.namespace) == rights("default", release.namespace)
    release.helm("uninstall")
