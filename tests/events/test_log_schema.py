"""The JSON Schema of the log's events, held against real logs."""

import json

import jsonschema
import pytest

from cohortq.events.log_schema import log_schema
from cohortq.workers.access.history import Export
from tests.harness import ROOT
from tests.logs import read_back
from tests.services.histories import history_of
from tests.services.outages import HistoryWithOutages

STORED_LOGS = sorted((ROOT / "tests/fixtures").rglob("log.jsonl*"))


def one_of_each_form(events):
    """Validating is slow, so of events that have the same fields with the same types, one stands for all."""

    def form(value):
        if isinstance(value, dict):
            return frozenset((name, each if name == "type" else form(each)) for name, each in value.items())
        return frozenset(map(form, value)) if isinstance(value, list) else type(value)

    return list({form(event): event for event in events}.values())


def check_strictly(events):
    """Unlike the published schema, this also refuses a field that the event's type doesn't declare."""
    definitions = {name: each | {"additionalProperties": False} for name, each in log_schema()["$defs"].items()}
    validators = {
        each["properties"]["type"]["enum"][0]: jsonschema.Draft202012Validator(each | {"$defs": definitions})
        for each in definitions.values()
        if "type" in each["properties"]
    }
    for event in one_of_each_form(events):
        validators[event["type"]].validate(event)


def test_the_published_schema_is_current():
    jsonschema.Draft202012Validator.check_schema(log_schema())
    is_current = json.loads((ROOT / "docs/log.schema.json").read_text()) == log_schema()
    assert is_current, "Run: python -m cohortq.events.log_schema > docs/log.schema.json"


def test_the_stored_logs_of_every_format_fit_it_as_they_were_written_and_as_they_are_read():
    assert {path.relative_to(ROOT).parts[2] for path in STORED_LOGS} == {"format-1", "format-2"}
    batches = [batch for path in STORED_LOGS for batch in Export(path).batches()]
    check_strictly(event for batch in batches for event in batch.events)
    written = (json.loads(line) for batch in batches for line in batch.lines)
    whole = jsonschema.Draft202012Validator(log_schema())
    for event in {(event["type"], "pardons" in event): event for event in written}.values():
        whole.validate(event)


def test_seeded_histories_fit_it():
    histories = [*map(history_of, range(5)), *map(HistoryWithOutages, range(3))]
    for history in histories:
        list(history.play(60))
    check_strictly(event for history in histories for event in read_back(history.virtual.events))


@pytest.mark.parametrize("wrong", [{"outcome": "fine"}, {"workload": 7}, {"type": "workload.gone"}, {"seq": None}])
def test_it_refuses_what_no_scheduler_writes(wrong):
    ended = {"type": "workload.ended", "workload": "7", "outcome": "failed", "exit_code": None, "a_later_field": 1}
    ended |= {"seq": 9, "time": 1.5, "pass": 8, "crc": "0badcafe"}
    validator = jsonschema.Draft202012Validator(log_schema())
    assert validator.is_valid(ended) and not validator.is_valid(ended | wrong)
