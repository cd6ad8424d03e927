"""What `submit` and `run` are given: a command or a file, with flags."""

import os
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import click

from ...events.errors import Refused
from ...events.orders import Receipt
from ...events.transport.connection import Link
from ...workers.access.submitter import is_utf8
from ..render.terminal import notice
from ..requests import RawEvent, ask, print_notices, signed
from .flags import read_flags

if TYPE_CHECKING:
    from ...services.dry_run import DryRun

_DOCUMENTS = (".yaml", ".yml", ".json", ".jsonl")


class JobCommand(click.Command):
    """Takes `-- CMD…` or `FILE`, which its callback gets as `command` and `file`."""

    allow_extra_args = True

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return ["[OPTIONS] (-- CMD... | FILE)"]

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if garbled := [word for word in args if not is_utf8(word)]:
            raise Refused(f"The argument {os.fsencode(garbled[0])!r:.200} is not UTF-8, and a job's arguments must be.")
        split = args.index("--") if "--" in args else len(args)
        try:
            words = super().parse_args(ctx, args[:split])
        except click.NoSuchOption as error:
            hint = "" if "--" in args else " If it belongs to your command, put -- before that."
            raise click.UsageError(error.format_message() + hint, ctx) from None
        if not ctx.resilient_parsing:
            ctx.params["command"], ctx.params["file"] = _command_or_file(args, words, args[split + 1 :])
        return []


def _command_or_file(args: list[str], words: list[str], command: list[str]) -> tuple[list[str], str | None]:
    if not words and not command:
        raise Refused("There is nothing to run. Give a command after --, or a FILE of jobs.")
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
    if file is None:
        request = flags.request({"command": command})
        return JobSpec([], [request], lambda _, error: Refused(flags.reworded(error)), from_file=False)

    from .files import read_job_file

    quotas, jobs = read_job_file(file, flags)
    requests = [job.request for job in jobs]
    return JobSpec(quotas, requests, lambda number, error: jobs[number].refusal(flags.reworded(error)), True)


def print_changes(first: Receipt) -> None:
    """Print the changes to quotas that a file of jobs made, as they affect other users too."""
    for change in first.get("changes", ()):
        notice(change)
