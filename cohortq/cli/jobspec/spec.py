"""What `submit` and `run` are given: a command, a script or a file, with flags."""

import os
import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import click

from ...events.errors import Refused
from ...events.orders import Receipt
from ...events.transport.connection import Link
from ...workers.access.submitter import is_utf8
from ..options import advice_on_unknown_flags
from ..render.terminal import notice
from ..requests import RawEvent, ask, print_notices, signed
from .flags import read_flags
from .scripts import command_request, is_script, script_request

if TYPE_CHECKING:
    from ...events.files.documents import Document
    from ...services.dry_run import DryRun

_DOCUMENTS = (".yaml", ".yml", ".json", ".jsonl")


class JobCommand(click.Command):
    """Takes `-- CMD…` or `FILE`, which its callback gets as `command` and `file`. For `SCRIPT [ARG…]` it gets both."""

    allow_extra_args = True

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return ["[OPTIONS] (-- CMD... | SCRIPT [ARG...] | FILE)"]

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if garbled := [word for word in args if not is_utf8(word)]:
            raise Refused(f"The argument {os.fsencode(garbled[0])!r:.200} is not UTF-8, and a job's arguments must be.")
        split = args.index("--") if "--" in args else len(args)
        if script := self._script_and_arguments(ctx, args, split):
            super().parse_args(ctx, args[: -len(script)])
            ctx.params["command"], ctx.params["file"] = script, script[0]
            return []
        with advice_on_unknown_flags(ctx, args):
            words = super().parse_args(ctx, args[:split])
        if not ctx.resilient_parsing:
            ctx.params["command"], ctx.params["file"] = _command_or_file(args, words, args[split + 1 :])
        return []

    def _script_and_arguments(self, ctx: click.Context, args: list[str], split: int) -> list[str]:
        """The first word that is no flag, if it names a script, and all that follows it. Those are the script's."""
        parser, words = self.make_parser(ctx), list[str]()
        parser.allow_interspersed_args = False
        with suppress(click.UsageError):  # The real parse says so.
            words = parser.parse_args(args[:split])[1]
        if ctx.resilient_parsing or not (words and is_script(words[0])):
            return []
        if ours := [word for word in words if any(word.partition("=")[0] in each.opts for each in self.params)]:
            notice(f"{ours[0]} comes after the script, so the script gets it. If it is for cohortq, put it before.")
        return words + args[split:]


def _command_or_file(args: list[str], words: list[str], command: list[str]) -> tuple[list[str], str | None]:
    if not words and not command:
        raise Refused("There is nothing to run. Give a command after --, a script, or a FILE of jobs.")
    if not words:
        return command, None
    if command:
        raise Refused(f"{words[0]!r} stands before the --, where only flags can.")
    is_document = words[0].lower().endswith(_DOCUMENTS)
    if len(words) == 1 and (is_document or not shutil.which(words[0])):
        return [], words[0]
    if is_document:
        raise Refused(f"Give one FILE of jobs, and not {words[1]!r} too.")
    if args[-len(words) :] != words:
        raise Refused(f"Put -- before the command {words[0]!r}, so that its flags can be told from cohortq's.")
    return words, None


@dataclass(frozen=True, slots=True)
class JobSpec:
    """The events to send for one `submit` or `run`."""

    quotas: list[RawEvent]
    jobs: list[RawEvent]
    refusal: Callable[[int, str], Refused]  # Makes the scheduler's error about job N name a flag or line.
    from_file: bool

    def send(self, link: Link) -> tuple[list[str], list[str]]:
        """Submit, and wait until the jobs are durably accepted. Returns their ids and the notices that were printed."""
        if len(self.quotas) + len(self.jobs) > 1:
            self.rehearse(link)  # So that one bad job keeps all from being sent.
        receipts = list(ask(link, self.quotas + self.jobs))
        notices = print_notices(receipts)
        print_changes(receipts[0])
        return self._accepted(receipts), notices

    def rehearse(self, link: Link, with_waits: bool = False) -> "DryRun":
        """Make a dry run on the cluster's present state, and raise if anything would be refused."""
        from ...workers.access.history.present import dry_run_now

        rehearsal = dry_run_now(link, signed(link, self.quotas + self.jobs), with_waits)
        self._accepted(rehearsal["receipts"])
        return rehearsal

    def _accepted(self, receipts: Sequence[Receipt]) -> list[str]:
        for number, receipt in enumerate(receipts, -len(self.quotas)):
            if "error" in receipt:
                raise Refused(receipt["error"]) if number < 0 else self.refusal(number, receipt["error"])
            if number >= 0 and "workload" not in receipt:
                raise self.refusal(number, "key: an event that submitted no job has used it already.")
        return [receipt["workload"] for receipt in receipts[len(self.quotas) :]]


def read_job_spec(command: list[str], file: str | None, typed: dict[str, Any]) -> JobSpec:
    flags = read_flags(typed)
    if file is None or command:
        request = script_request(command, flags) if file else command_request(command, flags)
        return JobSpec([], [request], lambda _, error: Refused(flags.reworded(error)), from_file=False)

    from .files import read_job_file

    quotas, jobs = read_job_file(file, _documents_in(file), flags)
    requests = [job.request for job in jobs]
    return JobSpec(quotas, requests, lambda number, error: jobs[number].refusal(flags.reworded(error)), True)


def _documents_in(file: str) -> list["Document"]:
    """Read a file of jobs. One that isn't named like one may have been meant as a script or a command."""
    from ...events.files.documents import read_documents

    if file == "-" or file.lower().removesuffix(".gz").endswith(_DOCUMENTS):
        return read_documents(file)
    advice = "A script must start with a line such as #!/bin/sh. To run a command, put -- before it."
    try:
        documents = read_documents(file)
    except Refused as error:
        raise Refused(f"{error} {advice if os.path.isfile(file) else 'To run a command, put -- before it.'}") from None
    if not any(isinstance(each.value, dict) and "jobs" in each.value for each in documents):
        raise Refused(f"{file} is neither a script nor a file of jobs. {advice}")
    return documents


def print_changes(first: Receipt) -> None:
    """Print the changes to quotas that a file of jobs made, as they affect other users too."""
    for change in first.get("changes", ()):
        notice(change)
