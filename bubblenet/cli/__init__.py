"""The command-line interface."""

import gc
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from bubblenet import __version__
from bubblenet.cli import cluster_commands, data_commands, model_commands, search_commands

app = typer.Typer(
    help="Search hyperparameters and train a calibrated ensemble on labelled medical images.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


COMMANDS: dict[str, Callable[..., None]] = {
    "run": search_commands.run_search,
    "recipes": data_commands.list_or_copy_recipes,
    "estimate": search_commands.estimate_cost,
    "submit": cluster_commands.submit_job,
    "launchers": cluster_commands.write_launcher_files,
    "predict": model_commands.predict_images,
    "evaluate": model_commands.evaluate_model,
    "ensemble": model_commands.refit_ensemble,
    "ablate": search_commands.ablate_run,
    "report": model_commands.rewrite_report_files,
    "export": model_commands.export_model,
    "audit": data_commands.audit_data,
    "cache": data_commands.manage_cache,
    "fetch": data_commands.fetch_dataset,
    "compare": search_commands.compare_searchers,
}
for name, function in COMMANDS.items():
    app.command(name)(function)
app.command("job", hidden=True)(cluster_commands.run_submitted_job)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        typer.echo(f"bubblenet {__version__}")
        raise typer.Exit


@app.callback()
def _add_global_options(
    version: Annotated[
        bool,
        Option("--version", callback=_print_version, is_eager=True, help="Print the version."),
    ] = False,
) -> None:
    """Declare the options that precede the command."""


def main() -> None:
    """Run the `bubblenet` executable."""
    # At the default threshold of 700, garbage collection takes a fifth of the import time.
    gc.set_threshold(20_000)
    # Allow `module:name` to refer to a module in the working directory.
    sys.path.append(str(Path.cwd()))
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    # Job schedulers stop a process with SIGTERM. Handle it like Ctrl-C.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    app()
