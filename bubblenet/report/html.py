"""Render the Jinja templates of self-contained HTML pages."""

from collections.abc import Callable
from typing import Any

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined


def render_template(template: str, filters: dict[str, Callable[..., str]], /, **values: Any) -> str:
    """Render `template`, a path below `bubblenet/report` or `bubblenet/tasks`.

    All `values` are HTML-escaped, because class names and paths come from the user.
    """
    environment = Environment(
        loader=ChoiceLoader(
            [PackageLoader("bubblenet", "report"), PackageLoader("bubblenet", "tasks")]
        ),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
    )
    environment.filters.update(filters)
    return environment.get_template(template).render(**values)
