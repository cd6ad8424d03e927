import random

import pytest

from cohortq.projections.state.task_ranges import TaskRanges
from cohortq.projections.state.task_sets import TaskSet


def random_array(chance):
    spans, start = [], 0
    for _ in range(chance.randint(1, 4)):
        start += chance.randint(0, 4)
        spans.append([start, start + chance.randint(1, 20), chance.choice([1, 1, 2, 3])])
        start = range(*spans[-1])[-1] + 1
    return TaskSet.of_spans(spans)


@pytest.mark.parametrize("seed", range(5))
def test_ranges_behave_as_plain_sets_do(seed):
    chance = random.Random(seed)
    for _ in range(100):
        array, other = random_array(chance), random_array(chance)
        everything = {*array.indexes()}
        assert array.first_missing_from(other) == min(everything - {*other.indexes()}, default=None)

        left, moved, line, expected = TaskSet(array), TaskSet(), TaskRanges(), set()
        for _ in range(4):
            some = set(chance.sample(sorted(everything), chance.randint(1, len(everything))))
            assert [*left.within(TaskSet.of(some)).indexes()] == sorted(some - expected)
            moved.add(cut := left.cut(TaskSet.of(some)))
            line.put_in_order(cut)
            expected |= some
            assert [*moved.indexes()] == [*array.within(moved).indexes()] == [*line.in_order()] == sorted(expected)
            assert [index for index in range(120) if left.holds(index)] == sorted(everything - expected)
