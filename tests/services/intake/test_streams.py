"""Scripts, output files and terminals, as a submission names them."""

import pytest
from pydantic import ValidationError

from cohortq.events import limits
from cohortq.events.errors import Refused
from cohortq.events.requests import Submit
from cohortq.events.values.file_patterns import fill_pattern, symbol_values
from cohortq.projections.state.cluster import Cluster
from cohortq.services.intake.submission import submission_fact


def logged(**fields):
    return submission_fact(Cluster(), 0, Submit(**{"command": ["bin/job.sh"], "chdir": "/w", "user": "ann"} | fields))


@pytest.mark.parametrize(
    ("pattern", "fields", "name"),
    [
        ("%x-%j.%u.%N", {}, "job.sh-12.ann.n1"),
        ("%A_%4a-%x", {"array": "0-9", "name": "%j"}, "12_0007-%j"),
        ("%j", {"array": "0-9"}, "120004179"),
        ("%a", {}, "4294967294"),
        ("100%%-%%j-%z-%", {}, "100%-%j-%z-%"),
        ("%99j%4x", {}, "0000000012job.sh"),
        (r"a\%j", {}, "a%j"),
    ],
)
def test_a_pattern_is_filled_in_as_slurm_does(pattern, fields, name):
    files = logged(output=pattern, **fields)["program"]["files"]
    assert fill_pattern(pattern, symbol_values(files, "12", 7, 0, "n1")) == name


@pytest.mark.parametrize(
    ("fields", "appends"),
    [
        ({"output": "a"}, False),
        ({"output": "%A", "array": "0-1"}, True),
        ({"output": "%%a", "array": "0-1"}, True),
        ({"output": "%3a", "array": "0-1"}, False),
        ({"output": "%j", "replicas": 2}, True),
        ({"output": "%j", "replicas": 2, "batch": True}, False),
    ],
)
def test_tasks_and_ranks_that_name_one_file_append_to_it(fields, appends):
    assert logged(**fields)["program"]["files"]["append"] == appends


@pytest.mark.parametrize(
    "fields",
    [{"stdin": True, "array": "0-1"}, {"terminal": (1, 1), "output": "a"}, {"stdin": True, "retries": 1}],
)
def test_a_job_with_its_callers_streams_runs_once_and_stores_nothing(fields):
    with pytest.raises(Refused, match="a job with a terminal or stdin"):
        logged(**fields)


@pytest.mark.parametrize(
    "script", ["echo", "#!\n", "#!/bin/sh\n\0", "#!/bin/sh\n" + "#" * limits.SCRIPT_BYTES], ids=len
)
def test_a_script_is_text_that_names_its_interpreter_within_the_limit(script):
    with pytest.raises((Refused, ValidationError)):
        logged(script=script)


@pytest.mark.parametrize("field", ["output", "error"])
@pytest.mark.parametrize("pattern", ["logs/", "/", ".", "logs/%j/.."])
def test_a_folder_is_refused_in_the_place_of_a_file(field, pattern):
    with pytest.raises(Refused, match=f"{field}: .* is a folder"):
        logged(**{field: pattern})
