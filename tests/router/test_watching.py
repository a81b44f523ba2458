"""What a router asks of workers that have nothing to do."""

from collections import Counter

from tests.support.cluster import cluster, until


async def test_an_idle_workers_metrics_are_read_less_often_than_its_models(tokenizer):
    async with cluster(tokenizer, 1, settings={"health_interval": 0.01}) as running:
        client, calls = running.workers[0].client, Counter()
        call = client.call

        async def counted(path, *arguments):
            calls[path] += 1
            return await call(path, *arguments)

        client.call = counted
        await until(lambda: calls["/v1/models"] >= 24)
        assert 4 <= calls["/metrics"] <= 9
