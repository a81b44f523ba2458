"""From a setting, EndpointSlices and DNS answers to workers, without I/O."""

import msgspec
import pytest

from warmroute.discovery.dns import read_addresses
from warmroute.discovery.members import Members
from warmroute.discovery.slices import Slice, read_slices
from warmroute.discovery.source import DiscoveryError, parse_source
from warmroute.settings import SettingsError, load_settings

HTTP = [{"name": "http", "port": 8000, "protocol": "TCP"}]
TWO_PORTS = [*HTTP, {"name": "events", "port": 5557}]


def pod(name, address, uid=None, **conditions):
    reference = {"kind": "Pod", "name": name, "uid": uid or f"uid-{name}"}
    return {"addresses": [address], "conditions": conditions, "targetRef": reference}


def piece(*endpoints, ports=HTTP):
    return msgspec.convert({"metadata": {}, "endpoints": endpoints or None, "ports": ports}, Slice)


class Service:
    def __init__(self, text="kubernetes://llm/vllm"):
        self.source, self.members = parse_source(text), Members()

    def see(self, *slices, at=0, deleted=()):
        self.members.update(read_slices(self.source, slices, deleted), at)
        return self.workers(at)

    def workers(self, at):
        return [(e.name, e.url.partition("//")[2], e.ready) for e in self.members.current(at)]


A, B = pod("a", "10.0.0.1"), pod("b", "10.0.0.2")
A_READY, B_READY = ("a", "10.0.0.1:8000", True), ("b", "10.0.0.2:8000", True)


@pytest.mark.parametrize(
    "text",
    [
        "kubernetes://vllm",
        "kubernetes://llm/vllm/http",
        "kubernetes://llm/vllm,tier=x",
        "kubernetes://../secrets",
        "kubernetes://LLM/vllm",
        "kubernetes://llm/vllm:0",
        "kubernetes://llm/vllm:",
        "dns://vllm",
        "dns://vllm:http",
        "dns://vllm:70000",
        "dns://a..b:8000",
        "dns://8.8.8.8/vllm:8000",
        "http://vllm:8000",
    ],
)
def test_a_wrong_source_is_named(text):
    with pytest.raises(SettingsError, match=r"^--discover: '.*' (is neither|has no port)"):
        load_settings({"discover": [text]}, {}, None)


def test_sources_need_no_workers_and_fit_in_one_variable():
    sources = ["kubernetes+https://llm/vllm:http", "dns://tasks.vllm_a.:8000"]
    settings = load_settings({}, {"WARMROUTE_DISCOVER": ", ".join(sources)}, None)
    assert (settings.discover, settings.workers) == (sources, [])
    assert [parse_source(s).certificate_name for s in sources] == ["vllm.llm.svc", "tasks.vllm_a"]


@pytest.mark.parametrize(
    ("suffix", "ports", "chosen"),
    [
        ("", [{"name": "", "port": 9000}], 9000),
        ("", TWO_PORTS, 8000),
        (":events", TWO_PORTS, 5557),
        (":5557", TWO_PORTS, 5557),
        (":9000", None, 9000),
        ("", [{"name": "api", "port": 1}, {"name": "log", "port": 2, "protocol": "UDP"}], 1),
    ],
)
def test_the_port_is_chosen(suffix, ports, chosen):
    found = Service("kubernetes://llm/vllm" + suffix).see(piece(A, ports=ports))
    assert found == [("a", f"10.0.0.1:{chosen}", True)]


@pytest.mark.parametrize(
    ("suffix", "ports", "message"),
    [
        (":web", TWO_PORTS, "has no port web; its pods' ports are: events 5557, http 8000"),
        (":80", HTTP, "has no port 80; its pods' ports are: http 8000"),
        ("", [{"name": "a", "port": 1}, {"name": "b", "port": 2}], "needs a :PORT"),
    ],
)
def test_a_wrong_port_is_named_with_the_right_ones(suffix, ports, message):
    with pytest.raises(DiscoveryError, match=message):
        Service("kubernetes://llm/vllm" + suffix).see(piece(A, ports=ports))


def test_a_named_port_may_differ_between_pods():
    found = Service().see(piece(A), piece(B, ports=[{"name": "http", "port": 9000}]))
    assert found == [A_READY, ("b", "10.0.0.2:9000", True)]


def test_a_service_without_pods_is_no_problem_but_a_missing_one_is():
    source = parse_source("kubernetes://llm/vllm:web")
    assert read_slices(source, [piece(ports=None)]).problem is None
    assert "no Service named vllm" in read_slices(source, []).problem


def test_a_pod_joins_when_ready_stays_through_a_lapse_and_leaves_when_terminating():
    service = Service()
    assert service.see(piece(pod("a", "10.0.0.1", ready=False))) == []
    assert service.see(piece(pod("a", "10.0.0.1", ready=True))) == [A_READY]
    assert service.see(piece(pod("a", "10.0.0.1", ready=False))) == [("a", "10.0.0.1:8000", False)]
    # With publishNotReadyAddresses, even a terminating pod is called ready.
    assert service.see(piece(pod("a", "10.0.0.1", ready=True, terminating=True))) == []
    assert service.see(piece()) == []


def test_a_dual_stack_pod_is_one_worker_and_an_ipv6_pod_is_one_too():
    service, six = Service(), piece(pod("a", "fd00::1"), pod("b", "fd00::2"))
    expected = [A_READY, ("b", "[fd00::2]:8000", True)]
    assert service.see(six, piece(A)) == expected
    assert service.see(six) == expected
    assert service.see(six, piece(pod("a", "10.0.0.1", terminating=True))) == expected[1:]
    assert service.see(six) == expected[1:]


def test_a_pod_that_moves_between_slices_never_leaves():
    service = Service()
    for at, slices in enumerate(
        [[piece(A, B)], [piece(B)], [piece(B), piece(A)], [piece(A, B)] * 2]
    ):
        assert service.see(*slices, at=at) == [A_READY, B_READY]
    assert service.members.next_change is None


def test_a_pod_that_vanishes_leaves_soon_whatever_else_changes():
    service = Service()
    service.see(piece(A, B))
    assert service.see(piece(B), at=10) == service.see(piece(B), at=11) == [A_READY, B_READY]
    assert service.workers(service.members.next_change) == [B_READY]
    assert service.workers(12) == [B_READY]


def test_pods_outlast_deleted_slices_that_come_back_slowly_and_one_by_one():
    service, four, six = Service(), piece(A), piece(pod("a", "fd00::1"), pod("b", "fd00::2"))
    both = service.see(four, six)
    assert both == [A_READY, ("b", "[fd00::2]:8000", True)]
    assert service.see(six, deleted=[four], at=1) == service.workers(20) == both
    assert service.see(deleted=[six], at=20) == service.workers(100) == both
    assert service.see(four, at=100) == service.workers(200) == both
    assert service.see(four, six, at=200) == both
    # From then on, one that vanishes leaves as soon as ever.
    service.see(four, piece(pod("a", "fd00::1")), at=201)
    assert service.workers(203) == [A_READY]


def test_the_pods_of_a_service_that_is_gone_for_good_leave_in_the_end():
    service = Service()
    service.see(piece(A))
    assert service.see(deleted=[piece(A)]) == service.see(at=299) == [A_READY]
    assert service.workers(300) == []


@pytest.mark.parametrize("heir", [("a", "10.0.0.1"), ("c", "10.0.0.1"), ("a", "10.0.0.3")])
def test_a_pod_is_gone_at_once_when_another_has_its_address_or_name(heir):
    service = Service()
    service.see(piece(A))
    assert service.see(piece(pod(*heir, uid="new", ready=False))) == []
    service.see(piece(pod(*heir, uid="new")))
    assert [endpoint.instance for endpoint in service.members.current(0)] == ["new"]


def test_of_two_pods_at_one_address_the_ready_one_has_it():
    service = Service()
    service.see(piece(pod("z", "10.0.0.1")))
    assert service.see(piece(pod("z", "10.0.0.1", ready=False), A)) == [A_READY]


def test_endpoints_that_are_not_pods_get_steady_names():
    found = Service().see(
        piece({"addresses": ["10.0.0.1"], "hostname": "gpu-1"}, {"addresses": ["10.0.0.2"]})
    )
    assert found[0][0] == "gpu-1"
    assert found[1] == Service().see(piece({"addresses": ["10.0.0.2"]}))[0]
    assert found[1][0].startswith("vllm-") and "10.0" not in found[1][0]


def test_a_name_that_no_header_could_hold_is_replaced():
    ((name, *_),) = Service().see(piece(pod("a\r\nSet-Cookie: x", "10.0.0.1")))
    assert name.startswith("vllm-")


def test_dns_gives_one_family_of_addresses():
    source = parse_source("dns+https://vllm.llm:8443")

    def urls(*addresses):
        return [endpoint.url for endpoint in read_addresses(source, addresses).endpoints]

    assert urls("fd00::1", "10.0.0.1", "10.0.0.1") == ["https://10.0.0.1:8443"]
    assert urls("fd00::2", "fd00::1") == ["https://[fd00::1]:8443", "https://[fd00::2]:8443"]
