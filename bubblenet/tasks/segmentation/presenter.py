"""Render a segmentation summary."""

from bubblenet.report.formatting import MIN_TEST_PATIENTS, SPLIT_TITLES, format_split_size
from bubblenet.report.result.presenter import Presenter
from bubblenet.report.result.table import Table
from bubblenet.storage.summary import Summary
from bubblenet.tasks.segmentation.tables import build_tables


class SegmentationPresenter(Presenter):
    template = "segmentation/report.html"
    table_names = ("regions", "cases")
    validation_loss_name = "1 - Dice"

    def format_headline(self, summary: Summary) -> str:
        split = "test" if summary["test"] else "val"
        scores = summary["test"] or summary["val"]
        assert scores is not None
        dice = scores["dice"]
        bounds = scores["dice_ci"]["whole"]
        interval = " (95% interval {:.3f} to {:.3f})".format(*bounds) if bounds else ""
        return (
            f"{SPLIT_TITLES[split]} Dice {dice['whole']:.3f}{interval} for the whole tumour, "
            f"{dice['core']:.3f} for the core and {dice['enhancing']:.3f} for the enhancing "
            f"tumour, on {format_split_size(summary['data'], split)}."
        )

    def list_test_set_notes(self, summary: Summary) -> list[str]:
        if summary["data"]["test"]["groups"] < MIN_TEST_PATIENTS:
            return [f"The scores are based on fewer than {MIN_TEST_PATIENTS} test patients."]
        return []

    def build_tables(self, summary: Summary) -> dict[str, Table]:
        return build_tables(summary)
