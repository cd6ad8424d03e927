"""Writing to the terminal: results to stdout, notices to stderr, and users' text always as text."""

import re

import click
import orjson

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def inert(text: str) -> str:
    """The text with its control characters spelt out, but for line feeds and tabs."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


def say(text: str) -> None:
    click.echo(inert(text))


def notice(text: str) -> None:
    click.echo(inert(text), err=True)


def say_json(value: object) -> None:
    click.echo(orjson.dumps(value))
