"""Cutting values and lists of commands down to slices."""

import os
from threading import Event

import pytest

from cohortq.events.errors import Refused
from cohortq.events.transport.slices import SLICE_BYTES, download, in_bounded_runs, upload


@pytest.mark.parametrize("size", [1, SLICE_BYTES, SLICE_BYTES + 1, 7 * SLICE_BYTES])
def test_a_value_comes_back_whole_whether_it_was_sliced_or_plain(link, size):
    value = os.urandom(size)
    upload(link, "sliced", value, 60, Event())
    link.redis.set("plain", value)
    assert download(link, "sliced", Event()) == download(link, "plain", Event()) == value
    assert link.redis.ttl("sliced") > 0


def test_a_value_that_is_gone_or_has_a_gap_is_refused(link):
    upload(link, "gap", bytes(3 * SLICE_BYTES), 60, Event())
    link.redis.hdel("gap", 1)
    for key in "gone", "gap":
        with pytest.raises(Refused, match="no longer in Redis"):
            download(link, key, Event())


def test_runs_keep_their_order_and_hold_a_slice_or_one_item():
    half = SLICE_BYTES // 2
    runs = in_bounded_runs(list("abcde"), [half, half, 1, 5 * half, 0])
    assert runs == [(["a", "b"], 2 * half), (["c"], 1), (["d"], 5 * half), (["e"], 0)]
    assert in_bounded_runs([], []) == [([], 0)]
