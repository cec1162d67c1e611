"""The commands that start and use a remote cluster."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from bubblenet import api
from bubblenet.cli.errors import handle_errors
from bubblenet.cli.options import (
    ConfigArgument,
    DataOption,
    MinutesOption,
    OutOption,
    SearcherOption,
    SeedOption,
    SetOption,
    TrialsOption,
    parse_assignments,
)

DETACH_MESSAGE = "Detached. Run the same command again to attach, or add --stop to stop the job."


def submit_job(
    out: OutOption,
    config: ConfigArgument = None,
    data: DataOption = None,
    minutes: MinutesOption = None,
    trials: TrialsOption = None,
    searcher: SearcherOption = None,
    seed: SeedOption = None,
    address: Annotated[
        str, Option(metavar="URL", help="URL of the cluster's Ray dashboard.")
    ] = "http://127.0.0.1:8265",
    assignments: SetOption = None,
    to: Annotated[
        Path | None,
        Option(
            metavar="DIR",
            help="Local directory for the downloaded results. Defaults to the last "
            "component of --out.",
        ),
    ] = None,
    stop: Annotated[bool, Option("--stop", help="Stop the job that writes to --out.")] = False,
) -> None:
    """Submit a run to a Ray cluster, and download its results.

    --data and --out are locations on the cluster. This command streams the job's output, and the
    job continues if it exits. Run the same command again to attach to the job, or to resume it.
    """
    from bubblenet.commands import submit as command
    from bubblenet.config.layers import convert_run_options
    from bubblenet.config.resolved import load_config

    with handle_errors(DETACH_MESSAGE):
        if stop:
            command.stop_job(out, address)
            return
        options = convert_run_options(
            data=data, minutes=minutes, trials=trials, searcher=searcher, seed=seed
        )
        resolved = load_config(config, parse_assignments(assignments) | options)
        raise typer.Exit(command.submit_job(resolved, out, address, to))


def write_launcher_files(
    out: Annotated[Path, Option(metavar="DIR", help="The directory to write the templates to.")],
) -> None:
    """Write editable templates that start a Ray cluster.

    There are templates for SSH hosts, AWS, GCP, Kubernetes and SLURM.
    """
    from bubblenet.commands.templates import write_launchers

    with handle_errors():
        typer.echo("\n".join(map(str, write_launchers(out))))


def run_submitted_job(submission_id: str) -> None:
    """Run a submitted job. Ray calls this on the cluster."""
    from bubblenet.commands import submit as command

    with handle_errors("Stopped. Submit the run again to resume."):
        command.run_job(submission_id, api.run)
