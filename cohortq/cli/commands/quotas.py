"""`cohortq apply` and `cohortq delete`: changing quota objects."""

import click

from ...events.errors import Refused
from ...events.files.documents import Document, read_documents, source_name
from ...events.files.manifests import object_kind, quotas_in
from ...events.orders import Receipt
from ...events.transport.connection import Link
from ...workers.access.accounts import is_shared
from ..options import given_cluster, json_option, url_option
from ..render.terminal import notice, say, say_json
from ..requests import RawEvent, ask, demand, print_notices
from ..unix_names import unknown_name_notices


@click.command("apply")
@click.argument("files", metavar="FILE...", nargs=-1, required=True, type=click.Path(allow_dash=True))
@click.option("--dry-run", is_flag=True, help="Change nothing. Show what would change, start and be preempted.")
@url_option
@json_option
def apply_command(files: tuple[str, ...], dry_run: bool, as_json: bool) -> None:
    """Create or replace the quota objects of Kueue manifests or short-form files, all or none.

    Example: cohortq apply quotas.yaml --dry-run
    """
    documents = [document for file in files for document in _documents_of(file)]
    sources = ", ".join(map(source_name, files))
    quotas, notices = quotas_in(documents)
    if not quotas:
        raise Refused(" ".join([f"There are no quota objects in {sources}.", *notices]))
    request = {"type": "quotas.applied", "manifests": [document.value for document in documents]}
    link = given_cluster(start=True)
    receipt, effects = _rehearse(link, request) if dry_run else (next(ask(link, [request])), {})
    if "error" in receipt:
        raise Refused(f"{sources}: {receipt['error']}")
    print_notices([receipt])
    if is_shared(link):
        for text in unknown_name_notices(quotas):
            notice(text)
    _show(receipt["changes"], effects, as_json)
    if dry_run:
        notice("This was a dry run, so nothing was changed.")


@click.command()
@click.argument("kind")
@click.argument("name")
@url_option
@json_option
def delete(kind: str, name: str, as_json: bool) -> None:
    """Delete a queue, local-queue, cohort, flavor or priority-class. Kueue's names for them work too.

    A queue admits nothing more, and goes when its last running job ends.

    Example: cohortq delete queue research
    """
    object_kind(kind)  # Refuses an unknown kind before connecting.
    [receipt] = demand(given_cluster(), [{"type": "quotas.deleted", "kind": kind, "name": name}])
    _show(receipt["changes"], {}, as_json)


def _documents_of(file: str) -> list[Document]:
    if not (documents := read_documents(file)):
        raise Refused(f"{source_name(file)} is empty.")
    return documents


def _rehearse(link: Link, request: RawEvent) -> tuple[Receipt, dict[str, list[str]]]:
    """What the scheduler would answer, and the workloads that it would touch."""
    from ...workers.access.history.present import dry_run_now

    rehearsal = dry_run_now(link, [request])
    effects = {
        "admitted": [event["workload"] for event in rehearsal["admitted"]],
        "preempted": [event["workload"] for event in rehearsal["stopped"]],
        "failed": [event["workload"] for event in rehearsal["failed"]],
    }
    return rehearsal["receipts"][0], {
        effect: [rehearsal["labels"][workload] for workload in dict.fromkeys(workloads)]
        for effect, workloads in effects.items()
    }


def _show(changes: list[str], effects: dict[str, list[str]], as_json: bool) -> None:
    if as_json:
        say_json({"changes": changes, **effects})
        return
    say("\n".join(changes) or "No changes.")
    for effect, labels in effects.items():
        if labels:
            say(f"would be {effect}: {', '.join(labels)}")
