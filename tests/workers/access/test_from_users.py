"""What a node reads from users is read safely, or refused."""

import marshal
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cohortq.workers.access.calls import from_users
from cohortq.workers.access.calls.from_users import encode_for_node, read_context, read_payload, read_stored
from cohortq.workers.access.calls.wire import Context

READERS = [getattr(from_users, name) for name in dir(from_users) if name.startswith("read_") and name != "read_stored"]
VALUES = st.recursive(st.none() | st.booleans() | st.integers(-9, 9) | st.floats() | st.binary() | st.text(), st.lists)


@given(st.binary() | VALUES.map(encode_for_node))
def test_whatever_a_user_writes_is_read_or_raises_value_error(written):
    for read in READERS:
        with suppress(ValueError):
            assert read(written) is not NotImplemented


def test_a_payload_has_each_function_once():
    calls = [(bytes(10_000), b"%d" % number) for number in range(100)]
    assert len(stored := from_users.encode_payload(calls)) < 11_000 and read_payload(stored) == calls


def test_a_context_keeps_a_path_that_is_not_utf8():
    context = Context("python", "/home/\udcff", ["/lib"], {"A": "b"}, argv=["x"])
    assert read_context(from_users.encode_context(context)) == context


def test_the_first_releases_format_is_read_only_for_work_with_no_owner():
    stored = marshal.dumps([(b"function", b"arguments")], 4)
    assert read_stored(read_payload, stored, None) == [(b"function", b"arguments")]
    with pytest.raises(ValueError, match="Expected"):
        read_stored(read_payload, stored, "alice")
