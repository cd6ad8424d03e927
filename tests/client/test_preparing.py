"""What a client does before anything is sent."""

import pickle
import subprocess
import sys
from datetime import timedelta

import orjson
import pytest

from cohortq import Refused
from cohortq.client.functions import pickled
from cohortq.client.options import submission_fields


@pytest.fixture(autouse=True)
def _tests_travel_by_value():
    """These functions are all local, so they do anyway."""


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prioirty": 1}, "Did you mean 'priority'"),
        ({"cpus": 2}, "Write resources={'cpu': 2}"),
        ({"resources": {"gpu": 1.5}}, "resources: 1.5 gpu"),
        ({"resources": {"cpu": float("nan")}}, "not an amount"),
        ({"retries": -1}, "retries"),
        ({"time": "soon"}, "not a duration"),
        ({"soft": True}, "node="),
        ({"node": "n1", "soft": True, "fail_on_busy": True}, "both spill and fail"),
        ({"bundle": 0}, "group="),
        ({"detached": True}, "name="),
        ({"queue": object()}, "numbers, text"),
    ],
)
def test_a_wrong_option_is_refused_with_its_cause(options, message):
    with pytest.raises(Refused, match=message):
        submission_fields(options)


def test_options_become_the_fields_of_a_submission():
    fields = submission_fields({"node": "n1", "soft": True, "time": timedelta(minutes=1), "queue": None})
    assert orjson.loads(fields) == {"time": 60, "affinity": {"node": "n1", "soft": True}}


def test_a_function_is_pickled_again_only_once_what_it_uses_has_changed():
    factor = 2

    def helper():
        return factor

    def outer():
        return helper()

    assert pickled(outer, None) is pickled(outer, None)
    factor = 3
    assert pickle.loads(pickled(outer, None).body)() == 3


def test_a_function_sees_changes_made_in_place():
    settings = {"rate": 1}

    def rate():
        return settings["rate"]

    first = pickled(rate, None)
    settings["rate"] = 2
    assert [pickle.loads(each.body)() for each in (first, pickled(rate, None))] == [1, 2]


def test_neither_the_package_nor_a_warm_process_imports_redis():
    code = "import sys, cohortq.workers.call_process.serve; print('redis' in sys.modules)"
    assert subprocess.run([sys.executable, "-P", "-c", code], capture_output=True, text=True).stdout == "False\n"
