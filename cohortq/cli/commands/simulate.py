"""`cohortq simulate`: scenarios and traces on the real core, with no cluster."""

from typing import get_args

import click

from ...events.errors import Refused
from ...events.files.documents import Document, parse_documents, read_text, source_name
from ...events.quota_specs import QueueStrategy
from ...events.values.durations import format_duration
from ...events.values.fields import BadField, FieldPath
from ...services.simulation import swf
from ...services.simulation.play import Played, play
from ...services.simulation.scenarios import Scenario, ScenarioState, Step, scenarios_in
from ..options import json_option
from ..render.terminal import notice, say, say_json


@click.command()
@click.argument("file", type=click.Path(allow_dash=True))
@click.option("--final", is_flag=True, help="Print only each scenario's last state.")
@click.option(
    "--strategy",
    type=click.Choice(get_args(QueueStrategy), case_sensitive=False),
    help="How a trace's jobs queue. Default: Backfill.",
)
@click.option(
    "--forecasts",
    type=click.IntRange(1),
    metavar="N",
    help="StartEstimate the start of every Nth job of a trace that has to wait, and say how far off that was.",
)
@click.option("--no-limits", is_flag=True, help="Play a trace as if no job gave --time.")
@json_option
def simulate(
    file: str, final: bool, strategy: QueueStrategy | None, forecasts: int | None, no_limits: bool, as_json: bool
) -> int:
    """Play scenarios (YAML or JSON Lines) or an SWF trace on a virtual clock.

    Exits 1 if a scenario's `expect` doesn't hold.

    \b
    Examples:
      cohortq simulate borrowing.yaml
      cohortq simulate trace.swf.gz --strategy StrictFIFO
    """
    text, source = read_text(file), source_name(file)
    if swf.looks_like_trace(text) or source.lower().endswith((".swf", ".swf.gz")):
        trace = swf.parse_trace(text, source)
        _play_trace(swf.without_limits(trace) if no_limits else trace, strategy or "Backfill", forecasts, as_json)
        return 0
    if strategy:
        raise Refused("--strategy is for SWF traces. In a scenario, set each queue's own strategy.")
    if no_limits:
        raise Refused("--no-limits is for SWF traces. In a scenario, leave out each job's `time`.")
    if forecasts:
        raise Refused("--forecasts is for SWF traces. The jobs of a scenario have no run times to foresee.")
    scenarios = [(document, *found) for document in parse_documents(text, source) for found in scenarios_in(document)]
    if not scenarios:
        raise Refused(f"{source} has no scenario.")
    differing = sum(not _play_scenario(*found, final=final, as_json=as_json) for found in scenarios)
    if differing:
        notice(f"{differing} of {len(scenarios)} scenarios didn't go as expected.")
    return 1 if differing else 0


def _play_trace(trace: swf.Trace, strategy: QueueStrategy, forecast_every: int | None, as_json: bool) -> None:
    for text in swf.left_out_notices(trace):
        notice(text)
    figures = swf.play_trace(trace, strategy, forecast_every)
    if as_json:
        say_json(figures)
        return
    say(f"{figures['jobs']:,} jobs on {figures['processors']:,} processors, by {strategy}")
    say(f"mean bounded slowdown  {figures['mean_bounded_slowdown']:.1f}")
    say(f"mean wait              {format_duration(figures['mean_wait_s'])}")
    say(f"worst wait             {format_duration(figures['worst_wait_s'])}")
    say(f"utilisation            {figures['utilisation']:.1%}")
    if (error_s := figures.get("median_forecast_error_s")) is not None:
        say(f"expected starts        off by {format_duration(error_s)} at the median, of {len(figures['forecasts']):,}")


def _play_scenario(document: Document, path: FieldPath, scenario: Scenario, *, final: bool, as_json: bool) -> bool:
    """Play one scenario and print its states. Returns whether every expectation held."""
    try:
        steps = list(play(scenario, final=final))
    except BadField as error:
        raise document.refusal(error.within(path)) from None
    shown = steps[-1:] if final else steps
    if as_json:
        say_json({"name": scenario.name, "states": [played.state for played in shown]})
    else:
        say(f"{scenario.name}: {scenario.about}" if scenario.about else scenario.name)
        for played in shown:
            say(_in_words(played))
    for played in steps:
        step = f"{scenario.name}, step {played.number + 1}"
        for text in played.notices:
            notice(f"{step}: {text}")
        for difference in played.differences:
            notice(f"{document.where((*path, 'steps', played.number, 'expect'))}: {step}: {difference}")
    return not any(played.differences for played in steps)


def _in_words(played: Played) -> str:
    state = _state_in_words(played.state) if played.state else ""
    return f"{played.number + 1:>4}  {_step_in_words(played.step):<24}  {state}".rstrip()


def _step_in_words(step: Step) -> str:
    if step.wait is not None:
        return f"wait {format_duration(step.wait)}"
    named = step.delete or step.node
    subject = step.submit["name"] if step.submit else named.name if named else step.finish or step.cancel or step.kill
    return f"{step.action} {subject or ''}"


def _state_in_words(state: ScenarioState) -> str:
    def placed(name: str) -> str:
        nodes = state["nodes"].get(name)
        return f"{name} ({' '.join(node or 'lost' for node in nodes)})" if nodes else name

    lists = {"running": state["running"], "pending": state["pending"], "failed": state["failed"]}
    return "; ".join(f"{title}: {', '.join(map(placed, names))}" for title, names in lists.items() if names)
