"""Convert errors into one message and an exit status."""

from collections.abc import Iterator
from contextlib import contextmanager

import typer

from bubblenet import api
from bubblenet.errors import InputError, RunError

RESUME_MESSAGE = "Interrupted. Run the same command again to resume."


@contextmanager
def handle_errors(interrupt_message: str = "Interrupted.") -> Iterator[None]:
    """Exit with status 2 for an InputError, and 1 for a RunError or an interrupt."""
    try:
        with api.enter_command_scope():
            yield
    except (InputError, RunError) as error:
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(2 if isinstance(error, InputError) else 1) from None
    except KeyboardInterrupt:
        typer.echo(interrupt_message, err=True)
        raise typer.Exit(1) from None
