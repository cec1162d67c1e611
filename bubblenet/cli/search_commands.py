"""The commands that train or search."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from bubblenet import api
from bubblenet.cli.errors import RESUME_MESSAGE, handle_errors
from bubblenet.cli.options import (
    AddressOption,
    ConfigArgument,
    DataOption,
    FoldsOption,
    MinutesOption,
    OutOption,
    ResultsOption,
    SearcherOption,
    SeedOption,
    SetOption,
    TrialsOption,
    parse_assignments,
)


def run_search(
    out: OutOption,
    config: ConfigArgument = None,
    data: DataOption = None,
    minutes: MinutesOption = None,
    trials: TrialsOption = None,
    searcher: SearcherOption = None,
    seed: SeedOption = None,
    address: AddressOption = None,
    folds: FoldsOption = None,
    retrain: Annotated[
        bool,
        Option(
            "--retrain",
            help="With --folds, search only in the first fold, and retrain its best candidate in "
            "the others.",
        ),
    ] = False,
    assignments: SetOption = None,
) -> None:
    """Search hyperparameters, train an ensemble and score it.

    Run the same command again to resume an interrupted run.
    """
    with handle_errors(RESUME_MESSAGE):
        api.run(
            config,
            out=out,
            data=data,
            minutes=minutes,
            trials=trials,
            searcher=searcher,
            seed=seed,
            address=address,
            folds=folds,
            retrain=retrain,
            settings=parse_assignments(assignments),
        )


def estimate_cost(
    config: ConfigArgument = None,
    data: DataOption = None,
    minutes: MinutesOption = None,
    trials: TrialsOption = None,
    folds: FoldsOption = None,
    assignments: SetOption = None,
) -> None:
    """Estimate the time and disk space of a run on this machine."""
    with handle_errors():
        settings = parse_assignments(assignments)
        typer.echo(
            api.estimate(
                config, data=data, minutes=minutes, trials=trials, folds=folds, settings=settings
            )
        )


def ablate_run(
    run: Annotated[Path, Argument(metavar="RUN", help="The directory of a finished run.")],
    out: ResultsOption,
    without: Annotated[
        list[str] | None,
        Option(
            metavar="COMPONENT",
            help="The component to disable: attention, balancing, progressive or ensemble. "
            "Repeatable. Defaults to every component that the run used.",
        ),
    ] = None,
) -> None:
    """Repeat a run without some components, and compare the scores."""
    with handle_errors(RESUME_MESSAGE):
        api.ablate(run, out=out, without=without or ())


def compare_searchers(
    out: ResultsOption,
    config: ConfigArgument = None,
    data: DataOption = None,
    function: Annotated[
        str | None,
        Option(metavar="MODULE:NAME", help="An objective function that maps parameters to a loss."),
    ] = None,
    space: Annotated[
        str | None,
        Option(
            metavar="MODULE:NAME",
            help="The Space of --function. Defaults to SPACE in the function's module.",
        ),
    ] = None,
    optimum: Annotated[
        float | None, Option(metavar="LOSS", help="The minimum loss of --function, if it is known.")
    ] = None,
    table: Annotated[
        list[str] | None,
        Option(
            metavar="NAME|FILE",
            help="A tuning table: a name such as car, hpolib or all, or a CSV file. Repeatable.",
        ),
    ] = None,
    searcher: Annotated[
        list[str] | None,
        Option(
            metavar="NAME[:OPTIONS]",
            help="A searcher to compare, such as tpe or dcwoa:population=20,synchronous=true. "
            "Repeatable. Defaults to auto, tpe, dcwoa, adscfgwo and random.",
        ),
    ] = None,
    seeds: Annotated[
        int, Option(metavar="N", help="Number of searches for each searcher and problem.")
    ] = api.DEFAULT_SEED_COUNT,
    trials: Annotated[
        int | None,
        Option(
            metavar="N", help="Number of candidates per search. Defaults to 50, except on images."
        ),
    ] = None,
    minutes: Annotated[
        float | None, Option(metavar="M", help="Simulated time limit of each search.")
    ] = None,
    simulated_workers: Annotated[
        int, Option(metavar="N", help="Number of concurrent trials in each search.")
    ] = 1,
    address: AddressOption = None,
    no_ray: Annotated[
        bool, Option("--no-ray", help="Run all searches in this process, without Ray.")
    ] = False,
    assignments: SetOption = None,
) -> None:
    """Compare searchers at equal cost.

    The problem is a set of images, a function or tuning tables. Run the same command again to
    resume. Add seeds, searchers or tables to extend the comparison.
    """
    with handle_errors(RESUME_MESSAGE):
        api.compare(
            config,
            out=out,
            data=data,
            function=function,
            space=space,
            optimum=optimum,
            tables=table,
            searchers=searcher,
            seeds=seeds,
            trials=trials,
            minutes=minutes,
            simulated_workers=simulated_workers,
            address=address,
            ray=not no_ray,
            settings=parse_assignments(assignments),
        )
