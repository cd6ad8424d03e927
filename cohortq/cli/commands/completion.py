"""`completion`: the script that makes a shell complete commands and flags."""

import click
from click.shell_completion import BashComplete, FishComplete, ZshComplete

_SHELLS = {shell.name: shell for shell in (BashComplete, ZshComplete, FishComplete)}


@click.command("completion")
@click.argument("shell", type=click.Choice(list(_SHELLS), case_sensitive=False))
def completion(shell: str) -> None:
    """Print the script for shell completion.

    Example, for ~/.bashrc: eval "$(cohortq completion bash)"
    """
    root = click.get_current_context().find_root().command
    click.echo(_SHELLS[shell](root, {}, "cohortq", "_COHORTQ_COMPLETE").source())
