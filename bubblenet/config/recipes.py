"""The recipes: YAML configurations that are installed with the package."""

from pathlib import Path

RECIPE_DIRECTORY = Path(__file__).parent.parent / "configs"


def list_recipes() -> dict[str, Path]:
    """Return the path of each recipe, by name."""
    return {path.stem: path for path in sorted(RECIPE_DIRECTORY.glob("*.yaml"))}


def read_recipe_description(path: Path) -> str:
    """Return the comment on the first line of a recipe."""
    return path.read_text(encoding="utf-8").partition("\n")[0].removeprefix("# ")
