"""The flags that most commands share, and the cluster that they lead to."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any

import click

from ..events.errors import CohortqError, Refused, refusals_about
from .render.terminal import notice

if TYPE_CHECKING:
    from ..events.transport.connection import Link

_Callback = Callable[..., Any]

_opened: "Link | None" = None  # The cluster that this command last connected to.


def _remember_url(ctx: click.Context, _: click.Parameter, url: str | None) -> None:
    if url:
        ctx.meta["url"] = url


url_option = click.option(
    "--url",
    metavar="URL",
    expose_value=False,
    callback=_remember_url,
    help="The cluster's Redis. Default: COHORTQ_URL, or else this machine's cluster.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def all_of(options: Sequence[Callable[[_Callback], _Callback]]) -> Callable[[_Callback], _Callback]:
    """One decorator that adds these flags, in this order."""

    def add(command: _Callback) -> _Callback:
        for option in reversed(options):
            command = option(command)
        return command

    return add


def given_url() -> str | None:
    """What `--url` said, before or after the command's name."""
    context = click.get_current_context(silent=True)  # Slurm's programs have none.
    url: str | None = context.meta.get("url") if context else None
    return url


def given_cluster(*, start: bool = False) -> "Link":
    """Connect to the cluster of `--url` or COHORTQ_URL, or else this machine's. For `start`, see `open_cluster`."""
    from ..workers.access.locate import check_cluster, open_cluster

    global _opened
    _opened = link = open_cluster(given_url(), start=start)
    check_cluster(link, notice)
    return link


def as_told(error: Exception) -> CohortqError:
    """An error that ends a command, as the user is told it. One that is our own fault is raised again."""
    if isinstance(error, CohortqError):
        return error
    from redis import RedisError

    from ..events.transport.retry import explained

    if isinstance(error, RedisError):
        return explained(error, _opened)
    raise error


def blaming(flag: str) -> AbstractContextManager[None]:
    """Put the flag's name before any refusal that is raised inside."""
    return refusals_about(f"--{flag}")


@contextmanager
def advice_on_unknown_flags(ctx: click.Context, args: list[str]) -> Iterator[None]:
    """For the parsing of `args` that end in a user's command, whose own flags are taken for ours without a `--`."""
    hint = "" if "--" in args else " If it belongs to your command, put -- before that."
    try:
        yield
    except click.NoSuchOption as error:
        if ctx.command.name == "submit" and error.option_name in ("--pty", "--stdin"):
            raise Refused(f"{error.option_name} needs `cohortq run`, which stays with its job.{hint}") from None
        raise click.UsageError(error.format_message() + hint, ctx) from None


def key_and_value(flag: str, written: str) -> tuple[str, str]:
    key, equals, value = written.partition("=")
    if not key or not equals:
        raise Refused(f"--{flag}: {written!r} must be written as KEY=VALUE.")
    return key, value


def read_labels(written: Iterable[str]) -> dict[str, str]:
    """The labels that a repeated `--label K=V` gives."""
    labels: dict[str, str] = {}
    for key, value in (key_and_value("label", each) for each in written):
        if labels.setdefault(key, value) != value:
            raise Refused(f"--label: {key!r} is given twice, and a job has only one value for each key.")
    return labels


label_filter = click.option(
    "--label",
    "labels",
    metavar="K=V",
    multiple=True,
    callback=lambda _context, _option, written: read_labels(written),
    help="Only for jobs that have this label. Repeatable.",
)
