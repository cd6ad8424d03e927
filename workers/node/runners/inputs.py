"""Fetching the results that calls name as their inputs. `access.calls.inputs` describes those."""

from collections.abc import Callable
from typing import Any

from ...access.calls.inputs import INPUTS_MARK, ResultName, filled_in, named_inputs
from ...access.calls.storage import results_key
from ...access.calls.wire import Call
from .payloads import LoadedCall
from .protocol import Host

Results = dict[ResultName, bytes]


def fetch_inputs(host: Host, owner: str | None, calls: list[LoadedCall], on_fetched: Callable[[Results], None]) -> None:
    """Call back with the results that these calls name.

    Results that Redis lacks are left out, and so are those that some of these calls are about to make.
    """
    if not (with_inputs := [each.call[1] for each in calls if each.call[1].startswith(INPUTS_MARK)]):
        on_fetched({})
        return
    names = {name for arguments in with_inputs for name in named_inputs(arguments)}
    fetch_results(host, owner, names - {(each.task.program["payload"], each.task.number) for each in calls}, on_fetched)


def with_results(call: Call, results: Results) -> Call:
    """The call with these results as its inputs. Each is filled in once, however often a user's bytes name it."""
    return call[0], filled_in(call[1], lambda name: results.pop(name, None))


def fetch_results(host: Host, owner: str | None, names: set[ResultName], on_fetched: Callable[[Results], None]) -> None:
    """Call back with those of these results that Redis has. Only their owner's keys are read."""
    by_payload: dict[str, list[int]] = {}
    for payload, index in names:
        by_payload.setdefault(payload, []).append(index)

    def fetched(replies: list[Any]) -> None:
        results: Results = {}
        for (payload, indexes), bodies in zip(by_payload.items(), replies, strict=True):
            if isinstance(bodies, list):  # A user can give their keys any type.
                results |= {(payload, index): body for index, body in zip(indexes, bodies, strict=True) if body}
        on_fetched(results)

    keys = host.link.keys.of(owner)
    if commands := [("HMGET", results_key(keys, payload), *indexes) for payload, indexes in by_payload.items()]:
        host.fetch(commands, fetched)
    else:
        on_fetched({})
