from warmroute.discovery.source import Endpoint
from warmroute.fleet.roster import Roster
from warmroute.replicas.news import Order


def roster(listed=(), found=(), orders=()):
    made = Roster(listed)
    made.found, made.orders = found, {order.url: order for order in orders}
    return made


def names(*arguments, **options):
    return {server.url: server.name for server in roster(*arguments, **options).servers()}


def test_an_address_that_is_listed_and_found_is_one_listed_worker():
    found = [Endpoint("a", "pod-a", "1"), Endpoint("b", "pod-b", "2"), Endpoint("b", "dns-b")]
    assert names(["a"], found) == {"a": "worker-0", "b": "pod-b"}
    assert names(["a"], found, [Order("a", False, [])]) == {"b": "pod-b"}


def test_no_two_workers_share_a_name():
    found = [Endpoint("b", "vllm-0", "1"), Endpoint("c", "vllm-0", "2"), Endpoint("d", "worker-0")]
    orders = [Order(url, True, [], name="worker-1") for url in "fe"]
    given = names(["a"], found, orders)
    assert len(set(given.values())) == 6
    assert given == names(["a"], found, orders[::-1])


def test_a_name_that_an_order_fixed_is_not_given_by_place():
    orders = [Order("b", None, [], name="worker-1")]
    assert names(["b", "c"], orders=orders) == {"b": "worker-1", "c": "worker-2"}


def test_orders_end_with_the_pod_that_they_were_about():
    orders = [Order("a", False, [], "old"), Order("b", None, [None], "old")]
    for instance, expected in [("old", [("b", True)]), ("new", [("a", False), ("b", False)])]:
        found = [Endpoint("a", "pod-a", instance), Endpoint("b", "pod-b", instance)]
        servers = roster(found=found, orders=orders).servers()
        assert [(server.url, server.closes(None)) for server in servers] == expected
