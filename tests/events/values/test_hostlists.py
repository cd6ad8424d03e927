"""Lists of nodes, in Slurm's notation."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cohortq.events.errors import Refused
from cohortq.events.values.hostlists import format_hostlist, parse_hostlist


@given(st.lists(st.from_regex(r"(n|gpu-|10\.0\.0\.)[0189]{0,3}", fullmatch=True), max_size=8))
def test_names_come_back_as_they_were_and_in_their_order(names):
    assert parse_hostlist(format_hostlist(names)) == names


def test_a_name_may_have_several_ranges():
    assert parse_hostlist("r[1-2]n[09-10]") == ["r1n09", "r1n10", "r2n09", "r2n10"]


@pytest.mark.parametrize("written", ["n[1-", "n[3-1]", "n[a]", "n[1-999999999999]"])
def test_a_list_that_is_wrong_or_endless_is_refused(written):
    with pytest.raises(Refused):
        parse_hostlist(written)
