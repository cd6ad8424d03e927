"""Appending events from a file."""

from collections.abc import Iterator

import click

from ...events.errors import Refused
from ...events.files.documents import Document, read_each
from ..options import given_cluster, json_option, url_option
from ..render.terminal import notice, say, say_json
from ..requests import RawEvent, ask, print_notices


@click.command()
@click.argument("file")
@url_option
@json_option
def publish(file: str, as_json: bool) -> None:
    """Append the events of a JSON Lines FILE, or of stdin for -, and print the id of each job that they submit.

    A refused event is reported with its line, and doesn't stop the others. The exit code is then 2.

    Example: cohortq publish events.jsonl
    """
    found = list(_events_in(file))
    requests = [each[0] for each in found if not isinstance(each, Refused)]
    receipts = ask(given_cluster(start=True), requests)
    jobs, refusals = [], []
    for each in found:
        if isinstance(each, Refused):
            refusals.append(str(each))
            continue
        request, document, path = each
        receipt = next(receipts)
        print_notices([receipt])
        if "error" in receipt:
            refusals.append(f"{document.where(path)}: {receipt['error']}")
        elif request["type"] == "workload.submitted" and "workload" in receipt:
            jobs.append(receipt["workload"])
    if as_json:
        say_json({"accepted": len(found) - len(refusals), "jobs": jobs, "refusals": refusals})
    elif jobs:
        say("\n".join(jobs))
    for refusal in refusals:
        notice(f"cohortq: {refusal}")
    notice(f"Accepted {len(found) - len(refusals):,} of {len(found):,} events.")
    if refusals:
        raise SystemExit(2)


def _events_in(file: str) -> Iterator[tuple[RawEvent, Document, tuple[int, ...]] | Refused]:
    """Each event and where it is written, or why it can't be sent."""
    for document in read_each(file):
        if isinstance(document, Refused):
            yield document
            continue
        listed = isinstance(document.value, list)
        for number, event in enumerate(document.value if listed else [document.value]):
            path = (number,) if listed else ()
            if isinstance(event, dict):
                yield event, document, path
            else:
                yield Refused(f"{document.where(path)}: an event must be a JSON object with a `type`.")
