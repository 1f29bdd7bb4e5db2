import pytest

from serving.policy.placement import NodeCapacity, ResourceRequest, Unschedulable, place
from serving.protocol.messages import Gpu, NodeReport, StandbyReport

GIB = 2**30


def node(name, gpus=0, free_gib=80, closed="", **report):
    cards = [
        Gpu(id=f"{name}{at}", name="H100", selector=str(at), memory_bytes=80 * GIB, free_bytes=free_gib * GIB)
        for at in range(gpus)
    ]
    return NodeCapacity(name, NodeReport(at=0, cores=8, memory_bytes=64 * GIB, gpus=cards, **report), closed)


def fill(resources, nodes, count):
    places = []
    for _ in range(count):
        places.append(chosen := place("fleet", resources, nodes))
        next(each for each in nodes if each.name == chosen.node).reserve("fleet", chosen)
    return places


def test_replicas_spread_over_nodes_and_have_their_gpus_to_themselves():
    nodes, resources = [node("a", 5), node("b", 2), node("c")], ResourceRequest(gpus=2)
    assert [each.gpu_ids for each in fill(resources, nodes, 3)] == [["a0", "a1"], ["b0", "b1"], ["a2", "a3"]]
    with pytest.raises(
        Unschedulable, match=r"with 2 GPUs: b has 0 of its 2 GPUs free; a has 1 of .* c has no GPU"
    ):
        place("fleet", resources, nodes)


def test_replicas_that_state_their_memory_share_gpus_until_they_are_full():
    nodes, resources = [node("a", 2)], ResourceRequest(1, 30 * GIB, 30 * GIB)
    assert [each.gpu_ids for each in fill(resources, nodes, 4)] == [["a0"], ["a1"]] * 2
    with pytest.raises(Unschedulable, match=r"30\.0 GiB on 1 GPU: a has 20\.0 GiB left"):
        place("fleet", resources, nodes)


def test_a_replica_that_would_like_more_than_a_gpu_gets_all_of_it():
    assert place("fleet", ResourceRequest(1, 60 * GIB, 200 * GIB), [node("a", 1)]).granted_bytes == 80 * GIB


@pytest.mark.parametrize(
    ("resources", "only", "reason"),
    [
        (ResourceRequest(gpus=1), node("a", 1, free_gib=10), "0 of its 1 GPU free"),
        (ResourceRequest(0, 65 * GIB, 65 * GIB), node("a"), "64.0 GiB of memory left"),
        (ResourceRequest(runs_code=True), node("a"), "without --allow-commands"),
        (ResourceRequest(), node("a", closed="is drained"), "a is drained"),
    ],
)
def test_a_node_that_takes_no_replica_says_why(resources, only, reason):
    with pytest.raises(Unschedulable, match=reason):
        place("fleet", resources, [only])


def test_a_standbys_weights_count_once():
    only = node("a", standbys={"model": StandbyReport(memory_bytes=40 * GIB)})
    assert len(fill(ResourceRequest(0, 41 * GIB, GIB, setup="model"), [only], 4)) == 4
    with pytest.raises(Unschedulable, match=r"20\.0 GiB of memory left"):
        place("other", ResourceRequest(0, 41 * GIB, GIB, setup="other"), [only])


def test_a_node_with_a_standby_comes_first_and_one_that_has_just_failed_last():
    nodes, resources = [node("a"), node("b", standbys_ordered=["model"])], ResourceRequest(setup="model")
    assert (place("fleet", resources, nodes).node, place("fleet", resources, nodes, {"b"}).node) == ("b", "a")
