"""Cutting values and lists of commands down to slices."""

import os
from threading import Event

import pytest

from cohortq.events.transport.slices import SLICE_BYTES, in_bounded_runs, read_in_slices


@pytest.mark.parametrize("size", [1, SLICE_BYTES, SLICE_BYTES + 1, 7 * SLICE_BYTES])
def test_a_long_string_comes_back_whole(link, size):
    link.redis.set("long", value := os.urandom(size))
    assert read_in_slices(link, "long", Event()) == value
    assert read_in_slices(link, "gone", Event()) == b""


def test_runs_keep_their_order_and_hold_a_slice_or_one_item():
    half = SLICE_BYTES // 2
    runs = in_bounded_runs(list("abcde"), [half, half, 1, 5 * half, 0])
    assert runs == [(["a", "b"], 2 * half), (["c"], 1), (["d"], 5 * half), (["e"], 0)]
    assert in_bounded_runs([], []) == [([], 0)]
