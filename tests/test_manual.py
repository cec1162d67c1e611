"""Run the manual's examples at a small scale, and check its links, names and length."""

import re
import runpy
import shlex
import shutil
import sys
from functools import wraps
from types import ModuleType

import pytest
import typer
from manual import CODE_BLOCK, GENERATED_PAGES, ROOT, WRITTEN_PAGES, list_examples
from support import QUICK_SETTINGS, invoke_cli, read_absolute_rows, write_csv
from volume_files import write_cases

import bubblenet
from bubblenet import api
from bubblenet.cli import app
from bubblenet.config.layers import load_settings, parse_overrides
from bubblenet.config.reference import render_settings_page
from bubblenet.config.validation import validate_config
from bubblenet.data.imaging.phantoms import generate_phantoms
from bubblenet.experiment.task import get_task

MAX_WORD_COUNT = 16_000
# These commands need a server or a full-size run, which their own tests provide.
PARSE_ONLY_COMMAND = re.compile(r"submit|figshare|run demo")
SINGLE_PROCESS_SETTINGS = {"cluster.ray": False, "cluster.cpus": 1, "report.figures": False}
SMALL_TRAINING_SETTINGS = {"stages.sizes": [16, 24], "stages.epochs": 0.1}
SMALL_CLASSIFIER_SETTINGS = SMALL_TRAINING_SETTINGS | {
    "model.backbone": QUICK_SETTINGS["model.backbone"]
}
SMALL_RECIPE_SETTINGS = {
    "unet3d": {"volume.width": 2, "volume.patch": 32, "stages.sizes": [30], "stages.epochs": 0.1},
    "wbm-dlnets": {
        "features.backbones": [QUICK_SETTINGS["model.backbone"]],
        "features.iterations": 1,
        "stages.sizes": [24],
    },
    "bcm-cnn": SMALL_CLASSIFIER_SETTINGS | {"data.slice_step": 4},
}
EXAMPLE_PAGES = [page for page in WRITTEN_PAGES if list_examples(page, "sh|python|yaml")]
LINKED_PAGES = [
    *WRITTEN_PAGES,
    *GENERATED_PAGES,
    *(ROOT / name for name in ("CHANGELOG.md", "CONTRIBUTING.md", "benchmarks/speed/README.md")),
]


def check_config(source, overrides):
    config = validate_config(load_settings(source, overrides))
    get_task(config).check_search(config)


def get_page_id(page):
    return page.relative_to(ROOT).as_posix()


def get_small_settings(config):
    if isinstance(config, dict):  # The example supplies its own backbone.
        return SMALL_TRAINING_SETTINGS
    return SMALL_RECIPE_SETTINGS.get(config, SMALL_CLASSIFIER_SETTINGS)


def with_small_budget(function):
    """Wrap `run`, `compare` or `estimate` so that it uses a tiny network and two trials."""

    @wraps(function)
    def call_with_small_budget(config=None, **arguments):
        if arguments.get("data"):
            settings = arguments.get("settings") or {}
            arguments["settings"] = settings | SINGLE_PROCESS_SETTINGS | get_small_settings(config)
            arguments.update(minutes=None, trials=2)
        if arguments.get("folds"):
            arguments["folds"] = 2
        if function.__name__ == "compare":
            arguments.update(seeds=1, trials=arguments.get("trials") or 5, ray=False)
        return function(config, **arguments)

    return call_with_small_budget


@pytest.fixture(scope="module")
def working_directory(phantom_table, tmp_path_factory):
    """The current directory, with the input files and the run that the examples refer to."""
    directory = tmp_path_factory.mktemp("examples")
    rows = read_absolute_rows(phantom_table)
    write_csv(directory / "labels.csv", rows)
    external_table = generate_phantoms(directory / "other", patient_count=21)
    write_csv(directory / "other_hospital.csv", read_absolute_rows(external_table))
    (directory / "new_scans").mkdir()
    for index, row in enumerate(rows[:3]):
        shutil.copy(row["path"], directory / f"new_scans/P{index}_1.png")
    shutil.copy(rows[0]["path"], directory / "scan.png")
    cases = write_cases(directory / "other_cases", 11)
    shutil.copytree(cases, directory / "BraTS2021", ignore=shutil.ignore_patterns("case10"))
    shutil.copytree(cases / "case10", directory / "new_cases")
    (directory / "losses.py").write_text(
        "from bubblenet.search import Float, Space\n"
        "SPACE = Space(x=Float(0, 1))\n"
        "def loss(params): return params['x']"
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        patch.syspath_prepend(directory)
        for name in ("run", "compare", "estimate"):
            patch.setattr(api, name, with_small_budget(getattr(api, name)))
            patch.setattr(bubblenet, name, getattr(api, name))
        bubblenet.run(data="labels.csv", out="runs/first", quiet=True)
        yield directory


def parse_commands(script):
    """Return the arguments of each `bubblenet` command in a shell script."""
    lines = script.replace("\\\n", " ").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("bubblenet ")]


def is_parse_only(arguments):
    return bool(PARSE_ONLY_COMMAND.search(" ".join(arguments)))


def run_shell_example(script):
    for arguments in parse_commands(script):
        if is_parse_only(arguments):
            typer.main.get_command(app).commands[arguments[0]].make_context("", arguments[1:])
        else:
            result = invoke_cli(*arguments)
            assert result.exit_code == 0, (arguments, result.output, result.exception)


def list_anchors(page):
    text = CODE_BLOCK.sub("", page.read_text("utf-8"))
    headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
    return [re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings]


def list_setting_keys():
    return re.findall(r"^\| `([\w.]+)` \|", render_settings_page(), re.MULTILINE)


def list_paper_sections():
    """Return (recipe names, `key` or `key: value` entries) for each paper in docs/papers.md."""
    sections = []
    for section in (ROOT / "docs/papers.md").read_text("utf-8").split("\n## "):
        if recipe_line := re.search(r"^Recipes?: .*", section, re.MULTILINE):
            setting_cells = re.findall(r"^\| .*? \| (`.*?) \|", section, re.MULTILINE)
            recipes = re.findall(r"`(.+?)`", recipe_line[0])
            sections.append((recipes, re.findall(r"`(.+?)`", " ".join(setting_cells))))
    return sections


@pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")
@pytest.mark.parametrize("page", EXAMPLE_PAGES, ids=get_page_id)
def test_page_examples_run(page, working_directory, monkeypatch):
    monkeypatch.setattr("bubblenet.search.registry._registered_searchers", {})
    for language, text in list_examples(page):
        if language == "sh":
            run_shell_example(text)
        elif language == "yaml":
            (working_directory / "example.yaml").write_text(text, encoding="utf-8")
            check_config("example.yaml", {})
        elif language == "python" and "tune.Tuner" not in text:  # test_tune.py runs it, with Ray.
            notebook = ModuleType("__main__")
            monkeypatch.setitem(sys.modules, "__main__", notebook)
            exec(compile(text, page.name, "exec"), vars(notebook))


def test_example_parser_finds_runnable_commands():
    scripts = [text for page in EXAMPLE_PAGES for _, text in list_examples(page, "sh")]
    commands = parse_commands("".join(scripts))
    assert sum(not is_parse_only(arguments) for arguments in commands) > 20


def test_settings_page_matches_schema():
    text = (ROOT / "docs/reference/settings.md").read_text("utf-8")
    assert text == render_settings_page(), "settings.md is out of date. Run: make docs"


def test_cli_and_api_pages_match_source():
    generator = runpy.run_path(str(ROOT / "docs/generate_reference.py"))
    for page, expected in generator["render_pages"]().items():
        assert page.read_text("utf-8") == expected, f"{page.name} is out of date. Run: make docs"


@pytest.mark.parametrize("page", LINKED_PAGES, ids=get_page_id)
def test_page_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / (path or page.name)
        assert target.exists(), path
        if anchor:
            assert anchor in list_anchors(target), f"{path}#{anchor}"


def test_readme_links_to_every_page():
    readme = (ROOT / "README.md").read_text("utf-8")
    paths = map(get_page_id, ROOT.glob("docs/**/*.md"))
    assert [path for path in paths if f"]({path})" not in readme] == []


def test_manual_stays_under_word_limit():
    word_count = sum(len(page.read_text("utf-8").split()) for page in WRITTEN_PAGES)
    assert word_count < MAX_WORD_COUNT


def test_papers_page_names_loadable_recipes():
    sections = list_paper_sections()
    assert len(sections) == 4
    for recipes, _ in sections:
        assert recipes
        for recipe in recipes:
            check_config(recipe, {})


def test_papers_page_names_valid_settings():
    setting_keys = list_setting_keys()
    for recipes, entries in list_paper_sections():
        assert entries
        for entry in entries:
            key, _, value = entry.partition(": ")
            assert key in setting_keys
            if value:
                recipe = "unet3d" if entry == "task: segment" else recipes[0]
                overrides = parse_overrides([f"{key}={value}"])
                check_config(recipe, overrides)
