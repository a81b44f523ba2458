"""The chart's Valkey pods, run with its scripts and configuration on real Valkey."""

import os
import signal

import pytest
from redis import AuthenticationError, Redis, RedisCluster
from redis.connection import parse_url

from tests.k8s.chart import Release
from tests.k8s.sandbox import main_process
from tests.support.pool import wait_for

PASSWORD = "p@ss/w:rd #1 \"q\" 'a' \\x41 $(HOME) %41+é\nrequirepass other"
STORES_ONLY = {
    "router": {"replicas": 0, "workers": ["http://vllm:8000"]},
    "index": {"maxMemory": "1.5Gi"},
    "pool": {"maxMemory": "64M", "clients": [{"podSelector": {}}], "extraConfig": ["hz 20"]},
    "secrets": {"indexPassword": PASSWORD, "poolPassword": PASSWORD[::-1]},
}


def test_single_servers_take_the_configuration_and_any_password(kube):
    with Release(kube).node() as release:
        release.apply("install", STORES_ONLY, wait=True)
        secrets = release.secrets()
        common = {"save": "", "appendonly": "no"}
        expected = {
            "index": {"maxmemory": str(3 * 2**29), "maxmemory-policy": "allkeys-lru"},
            "pool": {"maxmemory": "64000000", "maxmemory-policy": "volatile-ttl"}
            | {"maxmemory-samples": "64", "hz": "20"},
        }

        async def scenario():
            for store, config in expected.items():
                (address,) = release.addresses(store)
                given = parse_url(secrets[f"{store}-url"])
                assert given["host"] == f"warmroute-{store}.{release.namespace}.svc"
                client = Redis(**given | {"host": address}, decode_responses=True)
                assert client.config_get(*config | common) == config | common
                with pytest.raises(AuthenticationError):
                    Redis(address).ping()

        kube.inside(scenario)


def wait_until_whole(release, size):
    """Every node sees every other, at its present address and with no ghost beside them."""

    def whole():
        pods = release.pods("pool")
        addresses = {f"{pod['status'].get('podIP')}:6379" for pod in pods.values()}
        if len(pods) != size or not all(p["status"].get("conditions") for p in pods.values()):
            return False
        for pod in pods:
            try:
                script = "valkey-cli cluster info; valkey-cli cluster nodes"
                text = release.exec(pod, "sh", "-c", script, check=False).stdout
            except ProcessLookupError:
                return False
            nodes = [line for line in text.splitlines() if "@16379" in line]
            sound = [line for line in nodes if " connected" in line and "fail" not in line]
            seen = {line.split()[1].partition("@")[0] for line in sound}
            if "cluster_state:ok" not in text or len(nodes) != size or seen != addresses:
                return False
        return True

    wait_for(whole, 180)


def count_keys_then_write(release):
    """Returns how many of 60 keys a Cluster client found, before it wrote them all."""
    script = "for n in $(seq 60); do echo get key$n; echo set key$n kept; done | valkey-cli -c"
    output = release.exec("warmroute-pool-0", "sh", "-c", script).stdout.splitlines()
    assert output.count("OK") == 60
    return output.count("kept")


def test_a_cluster_forms_and_forms_again(kube):
    values = (STORES_ONLY, {"pool": {"mode": "cluster"}, "secrets": {"indexUrl": "redis://other"}})
    values += ({"index": {"mode": "existing"}},)
    with Release(kube).node() as release:
        release.apply("install", *values, wait=True)
        wait_until_whole(release, 3)
        assert count_keys_then_write(release) == 0
        assert count_keys_then_write(release) == 60

        # A replacement at a new address. The others keep their keys.
        before = release.addresses("pool")
        release.kubectl("delete", "pod", "warmroute-pool-1")
        wait_until_whole(release, 3)
        assert release.addresses("pool")[1] not in before
        assert 0 < count_keys_then_write(release) < 60

        # A crash, and a restart at the same address with the old files.
        os.kill(main_process(release.folder / "warmroute-pool-2"), signal.SIGKILL)
        wait_for((release.folder / "warmroute-pool-2/exits").exists)
        wait_until_whole(release, 3)
        assert 0 < count_keys_then_write(release) < 60

        # Two nodes come back at each other's addresses.
        first, second, third = release.addresses("pool")
        swap(release, {"warmroute-pool-0": second, "warmroute-pool-1": first})
        wait_until_whole(release, 3)
        assert release.addresses("pool") == [second, first, third]
        assert 0 < count_keys_then_write(release) < 60

        release.apply("upgrade", *values, {"pool": {"shards": 4}}, wait=True)
        wait_until_whole(release, 4)
        assert count_keys_then_write(release) == 0

        async def scenario():
            password = release.secrets()["pool-password"]
            client = RedisCluster(release.addresses("pool")[3], password=password)
            assert client.mget_nonatomic([f"key{n}" for n in range(1, 61)]) == [b"kept"] * 60

        kube.inside(scenario)


def swap(release, addresses):
    for pod, address in addresses.items():
        (release.folder / pod / "number").write_text(address.rpartition(".")[2])
    release.kubectl("delete", "pod", *addresses)
