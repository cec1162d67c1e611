from bubblenet.report.result.table import Estimate, Label, Table

TABLE = Table(
    title="Scores",
    header=[Label("Measure", "Metric"), "Value"],
    rows=[[Label("Recall", "Recall (yes)"), Estimate(0.5, [0.25, 0.75])]],
)


def test_spreadsheet_uses_csv_names_and_separate_interval_columns():
    header, rows = TABLE.to_spreadsheet()
    assert header == ["Measure", "Value", "Value low", "Value high"]
    assert rows == [["Recall", 0.5, 0.25, 0.75]]


def test_latex_uses_display_texts_and_inline_intervals():
    lines = TABLE.to_latex().splitlines()
    assert r"Metric & Value \\" in lines
    assert r"Recall (yes) & 0.500 (0.250 to 0.750) \\" in lines
