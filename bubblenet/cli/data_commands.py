"""The commands that manage data and configuration files."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from bubblenet import api
from bubblenet.cli.errors import RESUME_MESSAGE, handle_errors
from bubblenet.cli.options import LabelledArgument, SetOption, parse_assignments
from bubblenet.errors import InputError


def list_or_copy_recipes(
    name: Annotated[str | None, Argument(metavar="[NAME]", help="The recipe to copy.")] = None,
    out: Annotated[
        Path | None, Option(metavar="FILE.yaml", help="Path of the copy. Defaults to NAME.yaml.")
    ] = None,
) -> None:
    """List the built-in recipes, or copy one for editing."""
    from bubblenet.commands.templates import copy_recipe
    from bubblenet.config.recipes import list_recipes, read_recipe_description

    with handle_errors():
        if name is not None:
            typer.echo("\n".join(map(str, copy_recipe(name, out or Path()))))
            return
        if out is not None:
            raise InputError("--out requires the name of a recipe to copy.")
        for recipe_name, path in list_recipes().items():
            typer.echo(f"{recipe_name:<18} {read_recipe_description(path)}")


def audit_data(
    path: LabelledArgument,
    out: Annotated[
        Path, Option(metavar="DIR", help="The output directory for the findings and the split.")
    ],
    config: Annotated[
        str | None, Option(metavar="FILE", help="A YAML configuration file, or a recipe name.")
    ] = None,
    assignments: SetOption = None,
) -> None:
    """Detect duplicates, leakage and shortcuts, and split the data.

    Every run starts with the same audit.
    """
    with handle_errors():
        api.audit(path, out=out, config=config, settings=parse_assignments(assignments))


def manage_cache(
    clear: Annotated[
        bool, Option("--clear", help="Delete every entry that no running command is using.")
    ] = False,
    config: Annotated[
        str | None, Option(metavar="FILE", help="A configuration file that sets data.cache.")
    ] = None,
    assignments: SetOption = None,
) -> None:
    """List or clear the cache, which contains copies of your scans."""
    from bubblenet.cli.cache_report import clear_cache, describe_cache
    from bubblenet.config.resolved import load_config
    from bubblenet.data.cache.access import get_configured_root

    with handle_errors():
        root = get_configured_root(load_config(config, parse_assignments(assignments)).config)
        typer.echo("\n".join(clear_cache(root) if clear else describe_cache(root)))


def fetch_dataset(
    name: Annotated[str, Argument(metavar="NAME", help="The data set to download: figshare.")],
    out: Annotated[
        Path | None, Option(metavar="DIR", help="The output directory. Defaults to NAME.")
    ] = None,
) -> None:
    """Download a public data set."""
    with handle_errors(RESUME_MESSAGE):
        api.fetch(name, out=out or name)
