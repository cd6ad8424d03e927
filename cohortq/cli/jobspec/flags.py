"""The flags that describe a job, and the `workload.submitted` event that they make."""

import os
import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import click

from ...events import limits
from ...events.errors import Refused
from ...events.moments import parse_time_ahead
from ...events.signals import parse_signal
from ...events.values.amounts import parse_amount_with_unit, resource_name
from ...events.values.arrays import parse_array
from ...events.values.durations import parse_duration_with_unit
from ...workers.access.submitter import is_utf8, limits_environment, portable_environment
from ..options import all_of, blaming, key_and_value, read_labels
from ..render.terminal import notice
from ..requests import RawEvent
from .variables import check_settable, is_gang

_COUNT = click.IntRange(min=0, max=1 << 31)
_OPTIONS = [
    click.option("--name", metavar="NAME", help="What to call it. Commands take a name in place of an id."),
    click.option(
        "--label", metavar="K=V", multiple=True, help="A label of your own, for `list`, `events` and `usage`."
    ),
    click.option("--queue", metavar="QUEUE", help="Default: COHORTQ_QUEUE, or else `default`."),
    click.option("--priority", metavar="N", help="A number or a priority class. Higher goes first."),
    click.option("--cpus", metavar="N", help="Default: 1."),
    click.option("--mem", metavar="SIZE", help="Such as 4G or 4Gi. A job that uses more is ended."),
    click.option("--gpus", metavar="N", help="Whole devices, or a fraction of one."),
    click.option("--resource", metavar="K=V", multiple=True, help="Any other resource."),
    click.option("--nodes", metavar="N", type=click.IntRange(min=1), help="Start N ranks at once, each as asked."),
    click.option("--strategy", metavar="S", help="PACK, SPREAD, STRICT_PACK or, by default, STRICT_SPREAD."),
    click.option("--selector", metavar="K=V", multiple=True, help="A label that its node must have. K=A,B for either."),
    click.option("--tolerate", metavar="TAINT", multiple=True, help="KEY, KEY=VALUE or KEY=VALUE:EFFECT."),
    click.option("--node", metavar="NAME", help="Run on this node only."),
    click.option("--soft", is_flag=True, help="With --node: run elsewhere if that node is busy or gone."),
    click.option("--time", metavar="DURATION", help="Its time limit, with a unit: 90m, 1:30:00 or 1-12:00."),
    click.option("--retries", metavar="N", type=_COUNT, help="How often to rerun it if it fails. Default: 0."),
    click.option("--restarts", metavar="N", type=_COUNT, help="How often to rerun it if it is lost. Default: 3."),
    click.option("--lost-after", metavar="DURATION", help="How long its node may be silent before it counts as lost."),
    click.option("--signal", metavar="SIG@TIME", help="Warn it before its limit or a preemption, such as USR1@5m."),
    click.option("--after", metavar="JOB", multiple=True, help="Start once this job has succeeded."),
    click.option("--after-any", metavar="JOB", multiple=True, help="Start once this job has ended, in any way."),
    click.option("--after-failure", metavar="JOB", multiple=True, help="Start only if this job fails or is cancelled."),
    click.option("--after-start", metavar="JOB", multiple=True, help="Start once this job has started."),
    click.option("--after-each", metavar="JOB", multiple=True, help="Start each task after that index of this array."),
    click.option("--singleton", is_flag=True, help="Start once your earlier jobs of the same --name have ended."),
    click.option("--begin", metavar="WHEN", help="Don't start before this: 18:00, 'tomorrow 9:00', 'in 2h'."),
    click.option("--hold", is_flag=True, help="Don't start until `cohortq release`."),
    click.option("--array", metavar="RANGE", help="One task an index: 0-499, 1,3,5, or 0-499%8 for 8 at once."),
    click.option("--each", metavar="FILE", help="One task a line of FILE, or of stdin for -, in place of {}."),
    click.option("--throttle", metavar="N", type=click.IntRange(min=1), help="Run at most N of its tasks at once."),
    click.option("--chdir", metavar="DIR", help="Where it runs. Default: here."),
    click.option("--output", metavar="PATTERN", help="Also write its output to this file, such as logs/%x-%j.out."),
    click.option("--error", metavar="PATTERN", help="Write its stderr to this file, and not to that of --output."),
    click.option("--append", is_flag=True, help="Add to those files. Otherwise each attempt empties them."),
    click.option("--env", metavar="K=V", multiple=True, help="Set a variable. K alone passes on its value here."),
    click.option("--clean-env", is_flag=True, help="Pass on no variables but those of --env."),
]

# The flag that sets each field, where their names differ.
_FLAG_OF_FIELD = {
    "labels": "label",
    "replicas": "nodes",
    "tolerations": "tolerate",
    "affinity": "node",
    "resources": "resource",
}
_SAME_NAME = (
    "name",
    "queue",
    "priority",
    "strategy",
    "time",
    "retries",
    "restarts",
    "lost_after",
    "signal",
    "array",
    "throttle",
    "chdir",
    "begin",
)
AFTER_FIELDS = ("after", "after_any", "after_failure", "after_start", "after_each")  # Each names other jobs.
# Fields that are checked before they are sent. A person must give a unit that a program may leave out.
TYPED_FIELDS: dict[str, Callable[[str], object]] = {
    "time": parse_duration_with_unit,
    "lost_after": parse_duration_with_unit,
    "signal": parse_signal,
    "array": parse_array,
    "begin": lambda written: parse_time_ahead(written, time.time()),
}
_RESOURCE_OF_FLAG = {"cpus": "cpu", "mem": "memory", "gpus": "gpu"}

job_options = all_of(_OPTIONS)


@dataclass(frozen=True, slots=True)
class JobFlags:
    """The flags of `submit` or `run`, as fields of a submission."""

    fields: RawEvent  # Only what was typed.
    inherited: dict[str, str] | None  # The submitter's variables, to which a file and --env add. None if clean.

    def request(self, written: RawEvent) -> RawEvent:
        """The event that submits a job. Flags win over `written`, which wins over the submitter's own settings."""
        request = {"type": "workload.submitted"} | written | self.fields
        if "queue" not in request and "group" not in request and (queue := os.environ.get("COHORTQ_QUEUE")):
            request["queue"] = queue
        if "labels" in self.fields:
            request["labels"] = written.get("labels", {}) | self.fields["labels"]
        if "resources" in self.fields:
            asked = written.get("resources", {"cpu": 1})
            request["resources"] = {resource_name(name): asked[name] for name in asked} | self.fields["resources"]
        if isinstance(begin := request.get("begin"), str):  # Here, as the scheduler may be in another time zone.
            request["begin"] = parse_time_ahead(begin, time.time())
        if "command" in request:
            request["chdir"] = _absolute(request.get("chdir") or ".")
            for field in "output", "error":  # The scheduler refuses a folder, but can tell one only by its slash.
                if (path := request.get(field)) and os.path.isdir(os.path.join(request["chdir"], path)):
                    request[field] = os.path.join(path, "")
            with blaming("env"):
                check_settable(self.fields.get("env", {}), gang=is_gang(request))
            given = written.get("env", {}) | self.fields.get("env", {})
            if self.inherited is None:  # Its limits then stay with its record, so that a rerun inherits nothing either.
                request["env"] = limits_environment() | given
            else:
                request |= {"inherited_env": self.inherited | written.get("inherited_env", {}), "env": given or None}
        return request

    def reworded(self, error: str) -> str:
        """Reword the scheduler's refusal of a field so that it names the flag that set the field."""
        match = re.match(r"(\w+)\S*: (.*)", error, re.DOTALL)
        if not match or match[1] not in self.fields:
            return error
        field, problem = match.groups()
        flag = "gpus" if field == "resources" and " gpu" in problem else _flag_of(field)
        return f"--{flag}: {problem}"


def read_flags(flags: dict[str, Any]) -> JobFlags:
    fields = {name: flags[name] for name in _SAME_NAME if flags[name] is not None}
    for field, parse in TYPED_FIELDS.items():
        if field in fields:
            with blaming(_flag_of(field)):
                parse(fields[field])
    if flags["soft"] and flags["node"] is None:
        raise Refused("--soft needs --node NAME, the node to prefer.")
    if flags["nodes"]:
        fields = {"replicas": flags["nodes"], "strategy": "STRICT_SPREAD"} | fields
    given = {
        "labels": read_labels(flags["label"]),
        "resources": _resources(flags),
        "selector": _selector(flags["selector"]),
        "tolerations": list(flags["tolerate"]),
        "affinity": flags["node"] is not None and {"node": flags["node"], "soft": flags["soft"]},
        **{field: list(flags[field]) for field in AFTER_FIELDS},
        "singleton": flags["singleton"],
        **{field: os.path.expanduser(flags[field] or "") for field in ("output", "error")},
        "append": flags["append"],
        "held": flags["hold"],
        "each": flags["each"] is not None and _lines(flags["each"]),
        "env": dict(map(_variable, flags["env"])),
    }
    fields |= {field: value for field, value in given.items() if value}
    return JobFlags(fields, None if flags["clean_env"] else portable_environment())


def _resources(flags: dict[str, Any]) -> dict[str, str]:
    asked = [(flag, name, flags[flag]) for flag, name in _RESOURCE_OF_FLAG.items() if flags[flag] is not None]
    asked += [
        ("resource", *key_and_value("resource", pair)) for pairs in flags["resource"] for pair in pairs.split(",")
    ]
    resources = {}
    for flag, written, amount in asked:
        with blaming(flag):
            if (name := resource_name(written)) in resources:
                raise Refused(f"{name} is asked for twice.")
            if 0 < parse_amount_with_unit(name, amount) < limits.SMALLEST_MEMORY_BYTES and name == "memory":
                raise Refused(f"{amount} is too little memory to run in. The least is 1Mi.")
            resources[name] = amount
    return resources


def _selector(pairs: tuple[str, ...]) -> dict[str, list[str]]:
    selector: dict[str, list[str]] = {}
    for key, values in (key_and_value("selector", pair) for pair in pairs):
        if "=" in values:
            raise Refused("--selector takes one label. Repeat the flag for another.")
        if key.endswith(("!", "<", ">")):
            raise Refused(f"--selector can't compare with {key[-1]}=. List the values that are allowed, as K=A,B.")
        selector.setdefault(key.strip(), []).extend(map(str.strip, values.split(",")))
    return selector


def _variable(written: str) -> tuple[str, str]:
    return (written, os.environ[written]) if written in os.environ else key_and_value("env", written)


def _lines(file: str) -> list[str]:
    from ...events.files.documents import read_text, source_name

    with blaming("each"):
        if not (lines := [line for line in read_text(file).split("\n") if line.strip()]):
            raise Refused(f"{source_name(file)} has no lines, so there is nothing to run.")
    if padded := next((line for line in lines if line != line.rstrip()), None):
        notice(f"--each: lines are passed as they are, with any spaces at the end, as in {padded[-80:]!r}.")
    return lines


def _absolute(directory: str) -> str:
    try:
        directory = os.path.abspath(os.path.expanduser(directory))
    except FileNotFoundError:
        raise Refused("The current directory no longer exists. Change to another, or give --chdir.") from None
    if not is_utf8(directory):
        raise Refused(f"The directory {os.fsencode(directory)!r} is not named in UTF-8, and a job's must be.")
    return directory


def _flag_of(field: str) -> str:
    return _FLAG_OF_FIELD.get(field, field.replace("_", "-"))
