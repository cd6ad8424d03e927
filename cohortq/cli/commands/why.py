"""`cohortq why`: why a job waits, or waited."""

import shlex
from collections.abc import Iterator
from typing import Any

import click

from ...events.log import Event
from ...events.moments import LATEST, format_time, parse_when
from ...events.values.amounts import format_amounts, parse_amounts
from ...events.values.durations import format_duration
from ...services.explain.findings import Obstacle, listed, rival_label
from ...services.explain.past_waits import PastPreemption, PastStart
from ...workers.access.history.why import Why, why
from ..history import check_in_log, open_history, reader_of
from ..options import json_option, url_option
from ..render.terminal import job_label, say, say_json

_WAITED_FOR = {
    "quota": "for quota",
    "nodes": "for room on a node",
    "order": "behind other work",
    "group": "for its group",
    "dependency": "for jobs that it runs after",
    "begin": "for its time to begin",
    "held": "on hold",
}
_PAST_SHOWN = 10


@click.command("why")
@click.argument("job")
@click.option("--at", metavar="WHEN", help="Answer for this moment: 1234, 03:10, '2h ago', ISO 8601.")
@click.option("--from", "file", metavar="FILE", help="Read an export, not the cluster's log.")
@json_option
@url_option
def why_command(job: str, at: str | None, file: str | None, as_json: bool) -> None:
    """Say why JOB waits: what it lacks, who holds that, whose turn it is, and when it is expected to start.

    For a job that has started, say how long it waited for what, who held it up, whom it preempted, and what sent it
    back.

    Example: cohortq why train --at 03:10
    """
    when = LATEST if at is None else parse_when(at)
    with open_history(file) as history:
        check_in_log(history, when)
        answer = why(history, job, when, reader_of(history))
    if as_json:
        say_json(answer)
        return
    label = job_label(answer["id"], answer["name"], answer["index"])
    moment = f", at {format_time(answer['time'])} (after event {answer['seq']})" if at and answer["time"] else ""
    say("\n".join([f"{label}{moment}:", *_present(answer), *_past(answer)]))
    if not answer["obstacles"] and (seq := _end_of_longest_wait(answer)):
        source = ["--from", file] if file else []
        named = answer["id"] if answer["index"] is None else f"{answer['id']}[{answer['index']}]"
        say(f"  For more on what held it up: {shlex.join(['cohortq', 'why', named, '--at', str(seq), *source])}")


def _present(answer: Why) -> Iterator[str]:
    if not answer["obstacles"]:
        yield f"  {answer['text']}"
    for obstacle in answer["obstacles"]:
        yield f"  {obstacle['reason']}: {obstacle['text']}"
        yield from (f"    {line}" for line in _details(obstacle))
    if "loans" in answer:
        yield f"  {answer['loans']}"
    if "turn" in answer:
        yield f"  {answer['turn']['text']}"
    if answer["estimate"]:
        yield f"  {answer['estimate']}"


def _details(obstacle: Obstacle) -> Iterator[str]:
    for holder in obstacle.get("holders", ()):
        yield f"{rival_label(holder)}, in {holder['queue']}, holds {format_amounts(parse_amounts(holder['holds']))}."
    if (faults := obstacle.get("ruled_out_text")) and faults not in obstacle["text"]:
        yield f"Nodes ruled out: {faults}."
    yield f"It is woken by {obstacle['wakes']}."


def _past(answer: Why) -> Iterator[str]:
    lines = sorted(
        [(start["seq"], start["time"], _started(start)) for start in answer["starts"]]
        + [(each["seq"], each["time"], _preempted(each)) for each in answer["preemptions"]]
        + [(each["seq"], each["time"], f"Requeued. {each['reason']}") for each in answer["requeues"]]
    )
    if len(lines) > _PAST_SHOWN:
        yield f"  ({len(lines) - _PAST_SHOWN} earlier steps are in --json.)"
    for _, time, text in lines[-_PAST_SHOWN:]:
        yield f"  {format_time(time)}  {text}"
    if "ended" in answer and answer["held_up_by"]:
        yield f"  Until it ended, it was held up by {listed(map(rival_label, answer['held_up_by']))}."


def _end_of_longest_wait(answer: Why) -> int | None:
    """The `seq` of the last event before the job's longest wait ended, at which `why` shows what held it up."""
    waits = [(start["waited_s"], start.get("let_in_by")) for start in answer["starts"]]
    waits.append((answer["waiting_s"], answer.get("ended")))
    ends = [
        (sum(waited.values()), end["pass"] - 1) for waited, end in waits if end and waited.keys() - {"held", "begin"}
    ]
    return max(max(ends)[1], int(answer["id"])) if ends else None


def _started(start: PastStart) -> str:
    split = listed(f"{format_duration(seconds)} {_WAITED_FOR[reason]}" for reason, seconds in start["waited_s"].items())
    sentences = [f"Admitted after waiting {split}." if split else "Admitted at once."]
    if start["held_up_by"]:
        sentences.append(f"It was held up by {listed(map(rival_label, start['held_up_by']))}.")
    if split and "let_in_by" in start:
        sentences.append(f"It was let in by {_event(start['let_in_by'])}.")
    if start["preempted"]:
        sentences.append(f"It preempted {listed(map(rival_label, start['preempted']))}.")
    return " ".join(sentences)


def _preempted(preemption: PastPreemption) -> str:
    by = f"{preemption['by_label']} in the queue {preemption['by_queue']}"
    return f"Preempted by {by}, under the rule {preemption['rule']}."


def _event(event: Event) -> str:
    fields: Any = event
    subject = f"job {fields['workload']}" if "workload" in fields else fields.get("node")
    return f"event {event['seq']}, {event['type']}" + (f" of {subject}" if subject else "")
