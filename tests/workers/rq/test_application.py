import json
import pickle
from pathlib import Path

from cohortq.workers.access.calls.wire import unpack
from cohortq.workers.rq.application import Application
from cohortq.workers.rq.slot import perform

STORED = Path(__file__).parents[2] / "fixtures" / "format-1" / "cluster" / "redis.jsonl"


def test_settings_are_stored_as_json():
    application = Application(("high", "low"), ("numpy",), serializer="json", result_ttl_s=5, reuse_process=True)

    assert Application.from_json(application.to_json()) == application


def test_a_job_that_the_first_release_left_waiting_is_forked():
    commands = map(json.loads, STORED.read_text().splitlines())
    [payload] = [words[2] for words in commands if words[0] == "SET" and ":payload:rq-" in words[1]]

    call = pickle.loads(unpack(payload.encode("latin-1"))[0][0])

    assert (call.func, call.args) == (perform, (Application(("default",), reuse_process=False),))
