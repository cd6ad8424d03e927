import re
from collections import Counter, defaultdict
from http import HTTPStatus

import pytest

from cohortq import Refused, project
from tests.logs import append, job, new_cluster, read_back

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
