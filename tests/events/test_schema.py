import json
from typing import get_args, get_type_hints

import jsonschema
import pytest

from cohortq.events.log import Event
from cohortq.events.requests import REQUESTS, Submit
from cohortq.events.schema import schema
from tests.harness import ROOT

PAGE = (ROOT / "docs/events.md").read_text()


def test_the_published_schema_is_current():
    published = json.loads((ROOT / "docs/events.schema.json").read_text())
    assert published == schema(), "Run: python -m cohortq.events.schema > docs/events.schema.json"


@pytest.mark.parametrize(
    "event",
    [
        {"type": "workload.submitted", "command": ["echo", "hi"], "resources": {"cpu": 1}, "key": "k1"},
        {"type": "workload.submitted", "command": ["a"], "resources": {"memory": "4Gi", "gpu": 0.5}, "time": "2h"},
        {"type": "workload.submitted", "command": ["a"], "after": "b", "tolerations": ["spot"], "selector": {"a": "b"}},
        {"type": "node.capacity_changed", "node": "n1", "resources": {"cpu": 4}},
    ],
)
def test_the_schema_takes_events_as_producers_write_them(event):
    REQUESTS[event["type"]].model_validate(event)
    assert jsonschema.Draft202012Validator(schema()).is_valid(event)
    assert jsonschema.Draft202012Validator(schema()).is_valid([event, event])


@pytest.mark.parametrize(
    "event", [{"command": ["a"]}, {"type": "workload.admitted"}, {"type": "workload.submitted", "comand": ["a"]}]
)
def test_the_schema_refuses_what_the_scheduler_refuses(event):
    assert not jsonschema.Draft202012Validator(schema()).is_valid(event)


def test_the_manual_names_every_event_and_every_field_that_users_submit():
    logged = [name for event in get_args(Event) for name in get_args(get_type_hints(event)["type"])]
    fields = Submit.model_fields.keys() - {"actor", "rq", "payload", "context", "function", "client", "detached"}
    fields -= {"max_concurrency", "caller", "after_futures"}  # Like those, only the Python client sets these.
    assert [name for name in [*logged, *REQUESTS, *fields] if f"`{name}`" not in PAGE] == []
