"""What NetworkPolicies allow, by the API's rules. No network plug-in is at hand to enforce them."""

from typing import NamedTuple


class Pod(NamedTuple):
    """Without a namespace, it is an address outside the cluster."""

    namespace: str | None
    labels: dict


OUTSIDE = Pod(None, {})


def allowed(policies, source, target, port):
    return _lets(policies, "Egress", source, target, port) and _lets(
        policies, "Ingress", target, source, port
    )


def _lets(policies, direction, pod, other, port):
    applying = [
        policy["spec"]
        for policy in policies
        if policy["metadata"]["namespace"] == pod.namespace
        and direction in policy["spec"]["policyTypes"]
        and _selects(policy["spec"]["podSelector"], pod.labels)
    ]
    for rule in (rule for spec in applying for rule in spec.get(direction.lower()) or ()):
        peers, ports = rule.get("from" if direction == "Ingress" else "to"), rule.get("ports")
        if (not ports or any(each["port"] == port for each in ports)) and (
            not peers or any(_is_peer(peer, other, pod.namespace) for peer in peers)
        ):
            return True
    return not applying


def _is_peer(peer, pod, home):
    namespace = peer.get(
        "namespaceSelector", {"matchLabels": {"kubernetes.io/metadata.name": home}}
    )
    return (
        pod.namespace is not None
        and _selects(namespace, {"kubernetes.io/metadata.name": pod.namespace})
        and _selects(peer.get("podSelector", {}), pod.labels)
    )


def _selects(selector, labels):
    assert set(selector) <= {"matchLabels"}
    return selector.get("matchLabels", {}).items() <= labels.items()
