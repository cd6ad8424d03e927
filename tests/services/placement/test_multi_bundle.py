"""The search for placements, against brute force."""

import random
from functools import cache

import pytest

from tests.services.stories import Story

STRATEGIES = ["PACK", "SPREAD", "STRICT_PACK", "STRICT_SPREAD"]


def node_counts(bundles, nodes):
    """How many nodes each possible placement uses, with every bundle tried on every node and device."""

    def after(node, bundle):
        (cpu, devices, _), (asked_cpu, gpu) = node, bundle
        if asked_cpu > cpu:
            return
        if not gpu:
            yield cpu - asked_cpu, devices, True
        for number, left in enumerate(devices if gpu else ()):
            if left >= gpu:
                yield cpu - asked_cpu, tuple(sorted((*devices[:number], left - gpu, *devices[number + 1 :]))), True

    @cache
    def counts(placed, state):
        if placed == len(bundles):
            return {sum(used for _, _, used in state)}
        return {
            count
            for number, node in enumerate(state)
            for changed in after(node, bundles[placed])
            for count in counts(placed + 1, tuple(sorted((*state[:number], changed, *state[number + 1 :]))))
        }

    return counts(0, tuple(sorted((cpu, (10,) * gpus, False) for cpu, gpus in nodes)))


def tight_case(seed):
    """Nodes with just the room of a random placement, give or take a little. GPUs are in tenths."""
    chance = random.Random(seed)
    sizes = [0, 3, 4, 6, 7, 10] if seed % 2 else [0]
    bundles = [(chance.randint(1, 6), chance.choice(sizes)) for _ in range(chance.choice([3, 5, 7, 8, 8]))]
    loads = [[] for _ in range(chance.randint(1, 8))]
    for bundle in bundles:
        chance.choice(loads).append(bundle)
    nodes = [
        (
            max(1, sum(cpu for cpu, _ in load) + chance.choice([-1, 0, 0, 0, 1, 2])),
            -(-sum(gpu for _, gpu in load) // 10),
        )
        for load in loads
    ]
    return bundles, nodes


@pytest.mark.parametrize("seed", range(150))
def test_a_group_is_placed_whenever_it_can_be_and_on_the_best_number_of_nodes(seed):
    bundles, nodes = tight_case(seed)
    possible = node_counts(bundles, nodes)
    expected = {
        "PACK": min(possible, default=None),
        "SPREAD": max(possible, default=None),
        "STRICT_PACK": 1 if 1 in possible else None,
        "STRICT_SPREAD": len(bundles) if len(bundles) in possible else None,
    }
    for strategy in STRATEGIES:
        story = Story(**{f"n{number}": {"cpu": cpu, "gpu": gpus} for number, (cpu, gpus) in enumerate(nodes)})
        story.submit("g", reserve=True, strategy=strategy, bundles=[{"cpu": c, "gpu": g / 10} for c, g in bundles])
        used = {place.node for place in story.grant("g").placements} if story.job("g").granted else None
        assert (used and len(used)) == expected[strategy], strategy
        for node in used or ():
            assert min([*node.free.values(), *node.devices.values()]) >= 0


@pytest.mark.parametrize("strategy", ["PACK", "SPREAD", "STRICT_SPREAD"])
def test_a_wide_gang_is_placed(strategy):
    story = Story(**{f"n{number}": {"cpu": 2 + number % 3} for number in range(200)})
    story.submit("wide", replicas=200, resources={"cpu": 2}, strategy=strategy)
    assert len({place.node for place in story.grant("wide").placements}) == (134 if strategy == "PACK" else 200)


def test_jobs_go_first_to_gpus_that_nobody_else_occupies():
    story = Story(n1={"cpu": 4, "gpu": 2})
    story.report("n1", type="node.gpus_occupied", devices=[0])
    story.submit("first", resources={"gpu": 1})
    story.submit("second", resources={"gpu": 1})
    assert [story.grant(name).placements[0].devices for name in ("first", "second")] == [[1], [0]]


def test_a_cpu_job_does_not_strand_gpus():
    story = Story(gpus={"cpu": 8, "gpu": 2}, plain={"cpu": 8})
    story.submit("train", resources={"cpu": 4, "gpu": 1})
    story.submit("build", resources={"cpu": 4})
    assert story.grant("build").placements[0].node.name == "plain"
