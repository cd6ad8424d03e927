"""The parsers that we wrote, on text that nobody would."""

from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cohortq.events import limits
from cohortq.events.errors import Refused
from cohortq.events.values.amounts import format_amount, parse_amount
from cohortq.events.values.arrays import count_tasks, parse_array
from cohortq.events.values.durations import format_duration, parse_duration
from cohortq.services.simulation.swf import parse_trace, play_trace

fuzzed = settings(deadline=None, max_examples=200)


def made_of(*pieces):
    return st.lists(st.sampled_from([*pieces, *"0179. -", "9" * 20, "٣"]), max_size=8).map("".join) | st.text()


@fuzzed
@given(st.sampled_from(["cpu", "memory"]), made_of(*"eEmMkGib+") | st.floats() | st.integers() | st.booleans())
def test_an_amount_is_refused_or_a_bounded_integer(resource, written):
    with suppress(Refused):
        amount = parse_amount(resource, written)
        assert type(amount) is int and 0 <= amount <= limits.AMOUNT


@fuzzed
@given(st.integers(0, 1 << 40))
def test_a_printed_amount_reads_back(amount):
    assert parse_amount("cpu", format_amount("cpu", amount)) == amount
    assert parse_amount("memory", format_amount("memory", amount)) == pytest.approx(amount, rel=1e-3)


@fuzzed
@given(made_of(*"smhdwe:", "min") | st.floats() | st.integers())
def test_a_duration_is_refused_or_bounded(written):
    with suppress(Refused):
        assert 0 <= parse_duration(written) <= limits.DURATION_S


@fuzzed
@given(st.integers(0, limits.DURATION_S))
def test_a_printed_duration_reads_back_to_its_two_largest_units(seconds):
    assert parse_duration(format_duration(seconds)) == pytest.approx(seconds, rel=1 / 24)


@fuzzed
@given(made_of(*",:%"))
def test_an_array_is_refused_or_has_rising_indexes(written):
    with suppress(Refused):
        spans, throttle = parse_array(written)
        edges = [edge for span in spans for edge in sorted({range(*span)[0], range(*span)[-1]})]
        assert edges == sorted(set(edges)) and 0 < count_tasks(spans) <= limits.ARRAY_TASKS and throttle != 0


WORDS = st.sampled_from(["1", "2", "3", "4", "40", "0.5", "0", "-1", "9" * 15] * 8 + ["nan", "1e9", "x", ";"])


@fuzzed
@given(st.lists(st.lists(WORDS, min_size=8, max_size=12).map(" ".join), max_size=4))
def test_a_trace_is_refused_or_plays_to_its_end(lines):
    with suppress(Refused):
        trace = parse_trace("\n".join(["; MaxProcs: 4", *lines]), "a.swf")
        starts = play_trace(trace, "Backfill")["starts"]
        assert all(starts[str(job.number)] >= job.submit_s for job in trace.jobs)


@pytest.mark.parametrize(
    ("written", "hours"),
    [("1-12:00", 36), ("0-3", 3), ("2-0", 48), ("1-00:30", 24.5), ("1-1:30:00", 25.5), ("1:30:00", 1.5)],
)
def test_slurms_forms_of_a_duration_mean_what_they_do_there(written, hours):
    assert parse_duration(written) == hours * 3600


@pytest.mark.parametrize(
    ("written", "advice"),
    [("1 2 3", "write 1,2,3"), ("1\n2", "write 1,2"), ("0-10 000", "space"), ("1-10,000", "write 10000")],
)
def test_digits_that_may_be_one_index_or_several_are_refused(written, advice):
    with pytest.raises(Refused, match=advice):
        parse_array(written)


@pytest.mark.parametrize("written", [" 1, 2, 3\n", "1 - 3", "001,002,003"])
def test_spaces_around_an_arrays_punctuation_and_leading_zeros_mean_nothing(written):
    assert [index for span in parse_array(written)[0] for index in range(*span)] == [1, 2, 3]
