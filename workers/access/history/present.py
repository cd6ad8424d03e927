"""Questions that need the cluster's whole present state: why a job waits, dry runs, and forecasts.

Loading a large state takes seconds, and the projector already holds it. So a question goes to the projector first. If
that gives no answer, the asker loads the state, and works out the same answer itself.
"""

import os
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Literal, TypedDict, assert_never, cast

import orjson

from ....events.ids import WorkloadId
from ....events.transport.connection import Link
from ....events.transport.streams import log_head
from ....projections.state.cluster import Cluster
from ..rpc import RpcClient
from .history import collector_paused
from .live import latest_state

if TYPE_CHECKING:
    from ....services.dry_run import DryRun
    from ....services.forecast.estimates import Forecast
    from ....services.standing import Standing

ANSWERER = "present"  # The name under which the projector that writes the views takes questions.
LARGEST_MESSAGE_BYTES = 4 << 20  # Of a question or an answer. Redis hangs up on a subscriber that has 8 MB unread.


class _StandingQuestion(TypedDict):
    about: Literal["standing"]
    job: str
    user: str | None  # Whose jobs a name means.


class _DryRunQuestion(TypedDict):
    about: Literal["dry_run"]
    events: Sequence[object]
    with_waits: bool


class _ForecastQuestion(TypedDict):
    about: Literal["forecast"]
    jobs: Sequence[str] | None


class _ClusterQuestion(TypedDict):
    about: Literal["upcoming", "turns"]


Question = _StandingQuestion | _DryRunQuestion | _ForecastQuestion | _ClusterQuestion


def standing_from_projector(link: Link, job: str, user: str | None = None) -> "Standing | None":
    """Why a job waits, and until when. None if the projector gives no answer, or doesn't know the job."""
    return cast("Standing | None", _ask_projector(link, {"about": "standing", "job": job, "user": user}))


def dry_run_now(link: Link, events: Sequence[object], with_waits: bool = False) -> "DryRun":
    """What the scheduler would do if it got these events now."""
    return cast("DryRun", ask_now(link, {"about": "dry_run", "events": events, "with_waits": with_waits}))


def forecast_now(link: Link, jobs: Sequence[str] | None = None) -> "Forecast":
    """A forecast that goes on until these jobs have started, or with None, as far as its budget reaches."""
    return cast("Forecast", ask_now(link, {"about": "forecast", "jobs": jobs}))


def forecast_from_projector(link: Link, jobs: Sequence[str]) -> "Forecast | None":
    """As `forecast_now`, for callers that may be many at once, and so must not each load the state."""
    return cast("Forecast | None", _ask_projector(link, {"about": "forecast", "jobs": jobs}))


def answer(cluster: Cluster, question: Question, account: str | None, now: float) -> object:
    """Work out an answer for whoever has this account. This changes `cluster`, so throw it away afterwards."""
    # The core is imported only here, so that an asker whom the projector answers doesn't pay for that.
    from ....services.dry_run import dry_run
    from ....services.forecast.playing import forecast
    from ....services.standing import standing_of
    from ....services.upcoming import turns_of, upcoming_of

    match question["about"]:
        case "standing":
            workload_id = cluster.resolve(question["job"], question["user"])
            return workload_id and standing_of(cluster, workload_id, None, now)
        case "dry_run":
            return dry_run(cluster, question["events"], now, question["with_waits"], account)
        case "forecast":
            return forecast(cluster, now, cast("Sequence[WorkloadId] | None", question["jobs"]))
        case "upcoming":
            return upcoming_of(cluster, now)
        case "turns":
            return turns_of(cluster, now)
        case _:
            assert_never(question)


def ask_now(link: Link, question: Question) -> object:
    """The projector's answer, or else one that is worked out here."""
    if (answered := _ask_projector(link, question)) is not None:
        return answered
    with collector_paused():
        return answer(latest_state(link).cluster, question, link.keys.account, time.time())


def _ask_projector(link: Link, question: Question) -> object:
    try:
        if len(orjson.dumps(question)) > LARGEST_MESSAGE_BYTES:
            return None
    except orjson.JSONEncodeError:
        return None  # The core says what is wrong with such an event.
    asker = {"seq": log_head(link).seq, "zone": _local_zone(), "utc_offset_s": time.localtime().tm_gmtoff}
    with closing(RpcClient(link)) as client:
        response = client.ask_once(ANSWERER, {"question": question, **asker})
    return orjson.loads(response.data) if response and response.data else None


def _local_zone() -> str:
    """This machine's time zone as a value of TZ, as answers have times in words. A zone file ends in such a line."""
    with suppress(OSError, ValueError, IndexError):
        return os.environ.get("TZ") or Path("/etc/localtime").read_bytes().split(b"\n")[-2].decode()
    return ""
