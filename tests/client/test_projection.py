import re
from collections import Counter, defaultdict
from http import HTTPStatus

import pytest

from cohortq import Refused, project
from tests.logs import append, export, job, new_cluster, read_back

SHARED = []
INEXACT = {
    "state['jobs'] has the key 7, of type int": {7: 1},
    "state['jobs'][0] has the key None": [{None: 1}],
    "state['jobs'] has the key ('a', 'b')": {("a", "b"): 1},
    "state['jobs']['a'] is of type tuple": {"a": (1, 2)},
    "state['jobs'] is of type set": {1},
    "state['jobs'] is of type Counter": Counter(),
    "state['jobs'] is of type defaultdict": defaultdict(int),
    "state['jobs'] is of type HTTPStatus": HTTPStatus.OK,
    "state['jobs'][1] is a list that is also elsewhere": [SHARED, SHARED],
}


@pytest.fixture(autouse=True)
def log(link):
    virtual = new_cluster()
    virtual.publish(job("a"))
    append(link, read_back(virtual.events))


def test_a_state_that_json_would_change_is_refused_and_not_stored(server, tmp_path):
    for fault, value in INEXACT.items():
        with pytest.raises(Refused, match=re.escape(fault)):
            project(lambda state, event, value=value: state.update(jobs=value), tmp_path / "state", url=server.url)
    assert not (tmp_path / "state").exists()


def test_any_other_state_comes_back_as_it_was(server, tmp_path):
    exact = {"numbers": [1 << 70, 0.1, 1.0, True, None, float("inf")], "é": {"": [[], {}]}}
    for _ in range(2):
        assert repr(project(lambda state, event: state.update(exact), tmp_path / "state", url=server.url)) == repr(
            exact
        )


def test_an_export_is_folded_once_and_a_later_one_of_the_same_log_goes_on_from_there(tmp_path):
    def names(source):
        def note(state, event):
            if "name" in event:
                state.append(event["name"])

        virtual = new_cluster()
        for name in source:
            virtual.publish(job(name))
        return project(note, tmp_path / "state", source=export(tmp_path / source, virtual.events), initial=[])

    assert names("ab") == names("ab") == ["a", "b"]
    for other in "a", "xyz":
        with pytest.raises(Refused, match="doesn't go on from that event"):
            names(other)
    assert names("abc") == ["a", "b", "c"]


def test_with_an_initial_state_what_the_fold_returns_is_the_next(server, tmp_path):
    def count(total, event):
        return total + 1 if event["type"] == "workload.submitted" else None

    for _ in range(2):
        assert project(count, tmp_path / "state", initial=10, url=server.url) == 11
    assert project(lambda state, event: 5, tmp_path / "dict", url=server.url) == {}
    with pytest.raises(Refused, match="state is of type tuple"):
        project(count, tmp_path / "tuple", initial=(), url=server.url)
