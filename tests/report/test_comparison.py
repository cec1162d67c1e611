import base64
import json
import re
from xml.etree import ElementTree

import pytest
from support import read_csv

import bubblenet
from bubblenet.search import Float, Space

SPECIAL_CHARACTER_FILE_NAME = "=1+1 & $x^$ 脑.csv"
TRIAL_COUNT = 12
SEARCHERS = ["random", "woa:population=3,synchronous=true", "gwo:population=12"]


def run_comparison(output_directory, **arguments):
    return bubblenet.compare(
        out=output_directory, trials=TRIAL_COUNT, ray=False, quiet=True, **arguments
    )


def read_page(result):
    return " ".join(result.report.read_text(encoding="utf-8").split())


@pytest.fixture(scope="module")
def comparison(tmp_path_factory):
    directory = tmp_path_factory.mktemp("comparison")
    tables = [directory / SPECIAL_CHARACTER_FILE_NAME, directory / "plain.csv"]
    lines = ["<script>x</script>,loss", *(f"{value},{abs(value - 70)}" for value in range(200))]
    for table in tables:
        table.write_text("\n".join(lines), encoding="utf-8")
    return run_comparison(directory / "out", tables=tables, searchers=SEARCHERS, seeds=4)


def test_report_embeds_all_figures_without_external_links(comparison):
    links = re.findall(r'(?:src|href)="([^"]*)"', read_page(comparison))
    assert all(link.startswith("data:") for link in links)
    embedded_svgs = {base64.b64decode(link.partition(",")[2]).decode() for link in links[1:]}
    figure_paths = (comparison.folder / "figures").iterdir()
    figures = {path.stem: path.read_text(encoding="utf-8") for path in figure_paths}
    assert embedded_svgs == set(figures.values())
    assert set(figures) == {"regret", "regret_by_task", "box", "histogram", "heat_map", "residuals"}


@pytest.mark.parametrize(
    "expected_text",
    [
        ">synchronous, 3 agents",
        ">asynchronous, 12 agents",
        "initial population of gwo:population=12, which is equivalent to random search",
        "Friedman, over blocks",
        "F(2, 14)",
        "Shapiro-Wilk",
        "symmetric about zero",
        "to the table&#39;s median",
    ],
)
def test_report_states_setup_and_test_assumptions(comparison, expected_text):
    assert expected_text in read_page(comparison)


def test_summary_file_matches_returned_summary(comparison):
    assert json.loads((comparison.folder / "summary.json").read_bytes()) == comparison.summary


@pytest.mark.parametrize(
    ("table_name", "column"),
    [("searches", "regret"), ("searchers", "mean_rank"), ("pairs", "wins")],
)
def test_csv_table_matches_summary(comparison, table_name, column):
    values = [float(row[column]) for row in read_csv(comparison.folder / f"{table_name}.csv")]
    assert values == [entry[column] for entry in comparison.summary[table_name]]


def test_curve_table_has_row_per_searcher_and_trial(comparison):
    assert len(read_csv(comparison.folder / "curves.csv")) == len(SEARCHERS) * TRIAL_COUNT


def test_report_escapes_parameter_names(comparison):
    assert "<script" not in read_page(comparison)
    assert "&lt;script&gt;x" in read_page(comparison)


def test_csv_table_escapes_spreadsheet_formulas(comparison):
    first_row = read_csv(comparison.folder / "searches.csv")[0]
    assert first_row["task"] == f"'{SPECIAL_CHARACTER_FILE_NAME}"


def test_heat_map_preserves_special_characters(comparison):
    svg = ElementTree.parse(comparison.folder / "figures/heat_map.svg")
    assert SPECIAL_CHARACTER_FILE_NAME in svg.getroot().itertext()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("objective", "seed_count", "expected_texts"),
    [
        pytest.param(
            lambda params: params["x"],
            1,
            ["One seed allows no significance test", "no confidence band", "requires 6 seeds"],
            id="one_seed",
        ),
        pytest.param(
            lambda params: 1.0, 3, ["All searchers tied", "The optimum is unknown"], id="all_tied"
        ),
    ],
)
def test_report_omits_tests_when_data_is_insufficient(
    tmp_path, objective, seed_count, expected_texts
):
    space = Space(x=Float(0, 1))
    result = run_comparison(
        tmp_path, function=objective, space=space, searchers="random,sobol", seeds=seed_count
    )
    text = re.sub(r'"data:[^"]*"', "", read_page(result))
    for expected_text in (*expected_texts, "no Friedman test", "no ANOVA"):
        assert expected_text in text
    assert not re.search(r"\b(nan|None|inf)\b", text)
