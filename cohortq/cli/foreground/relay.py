"""Passing on the output of one job while it runs."""

import sys
import threading
from functools import partial
from typing import TextIO

from ...events.errors import Refused
from ...events.transport.connection import Link
from ...projections.views.records import FINISHED, RunRecord, WorkloadRecord, runs_of
from ...projections.views.text import unhandled_warning
from ...workers.access.output import Attempt, NodeAway, OutputReader
from ...workers.access.remote_process import CUT_OFF
from ...workers.access.views import Views
from ...workers.guard.descriptors import write_fully
from ..render.following import WaitTeller, attempt_of, fate, label
from ..render.terminal import Unwritable, notice
from ..requests import ask
from .attachment import Attachment


class Relay:
    """Passes on the output of one job's attempts, in turn, with a thread for each rank."""

    def __init__(self, link: Link, stdout: TextIO) -> None:
        self.own_exit_code = 0  # Not 0 if a job that had our streams couldn't deliver all of its output.
        self._link, self._stdout = link, stdout
        self._attachment: Attachment | None = None
        self._is_cancelled = False
        self._unwritable: Unwritable | None = None
        self._threads: dict[Attempt, threading.Thread] = {}
        self._latest = 0  # The number of the attempt whose node is still waited for, if it doesn't answer.

    def follow(self, workload_id: str, waits: WaitTeller) -> WorkloadRecord:
        attempts = 1
        for record in Views(self._link).follow(workload_id):
            self._latest = record["attempts"]  # Even if it was lost, as it goes on if its node is back in time.
            if self._attachment and (record["state"] == "pending" or record["attempts"] > 1):
                self._cancel_instead_of_restart(record)
                continue
            for run in runs_of(record):
                if run["attempt"] > attempts:
                    self._join()
                    attempts = run["attempt"]
                    waits.start_over()
                    why = f" The last one ended: {record['reason'].rstrip('.')}." if record["reason"] else ""
                    notice(f"{label(record)} starts attempt {attempts}, on {run['node']}.{why}")
                if "caller" in record["submission"].get("program", {}) and not run.get("rank"):
                    self._attach(record, run)
                elif (attempt := attempt_of(record, run)) not in self._threads:
                    self._threads[attempt] = threading.Thread(
                        target=self._copy, args=(run["node"], attempt, record["submission"].get("owner")), daemon=True
                    )
                    self._threads[attempt].start()
            if record["state"] == "pending" and "waits" in record:
                waits.tell(record)
        self.finish()
        if self._attachment:
            self._note_how_it_ended(self._attachment, record)
        if self._unwritable:
            raise self._unwritable
        if record["state"] != "succeeded" and not _exited_by_itself(record):
            notice(f"cohortq: {fate(record)}")
        elif cause := unhandled_warning(record):
            notice(f"cohortq: {label(record)} failed: {cause}")
        return record

    def finish(self) -> None:
        """Wait for the last output of a job that has ended."""
        self._latest = 0
        self.detach()
        self._join()

    def detach(self) -> None:
        """Take our streams back from a job that has them, which ends that job."""
        if self._attachment:
            self._attachment.close()

    def _attach(self, record: WorkloadRecord, run: RunRecord) -> None:
        if not self._attachment and "ended_at" not in run:
            terminal, attempt = bool(record["submission"]["program"]["caller"]["terminal"]), attempt_of(record, run)
            stdout = self._stdout.fileno()
            self._attachment = Attachment(self._link, str(run["node"]), attempt, stdout, terminal=terminal)

    def _cancel_instead_of_restart(self, record: WorkloadRecord) -> None:
        self.detach()
        if record["state"] not in FINISHED and not self._is_cancelled:
            self._is_cancelled = True
            notice(f"cohortq: {label(record)} can't start again, as its input isn't stored. {record['reason'] or ''}")
            list(ask(self._link, [{"type": "workload.cancelled", "workload": record["id"]}]))

    def _note_how_it_ended(self, attachment: Attachment, record: WorkloadRecord) -> None:
        process = attachment.process
        if process.write_error:
            self._unwritable = Unwritable(process.write_error)
        elif process.exit_code is None and record["state"] == "succeeded":
            self.own_exit_code = CUT_OFF
            notice(f"cohortq: {label(record)} has ended, but not all of its output came through.")
        elif process.problem and attachment.broke:
            notice(f"cohortq: {process.problem}")

    def _join(self) -> None:
        for thread in self._threads.values():
            thread.join()

    def _copy(self, node: str, attempt: Attempt, owner: str | None) -> None:
        stdout, stderr = (partial(_write, stream.fileno()) for stream in (self._stdout, sys.stderr))
        with OutputReader(self._link, owner=owner) as reader:
            while True:
                try:
                    return reader.copy(node, attempt, stdout, stderr, follow=True)
                except Refused as error:
                    return notice(f"cohortq: {error}")
                except NodeAway:
                    if attempt.number != self._latest:
                        return notice(f"cohortq: {node} doesn't answer, so some of the output may be missing.")
                except Unwritable as error:  # Cancel the job, as a local command ends when its output can't be written.
                    self._unwritable = error
                    list(ask(self._link, [{"type": "workload.cancelled", "workload": attempt.workload}]))
                    return None


def _write(descriptor: int, chunk: bytes) -> None:
    """Unbuffered, so that output shows as it comes."""
    try:
        write_fully(descriptor, chunk)
    except OSError as error:
        raise Unwritable(error) from None


def _exited_by_itself(record: WorkloadRecord) -> bool:
    """Whether the job failed by its own exit code. That needs no message from us, as with a local command."""
    if record["state"] != "failed" or not record["exit_code"] or not record["ended_runs"]:
        return False
    return not record["ended_runs"][-1].keys() & {"ending", "rank"}
