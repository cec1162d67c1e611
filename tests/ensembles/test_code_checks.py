"""A bundle rejects a custom network whose code has changed since training."""

import json
import sys
from types import ModuleType

import pytest
from support import run_quick_search

import bubblenet

SOURCE = """
from torch import nn

class Network(nn.Sequential):
    def __init__(self):
        super().__init__(
            nn.Conv2d(3, 6, 3, stride=2, padding=1), nn.LeakyReLU(0.01), nn.MaxPool2d(2)
        )

    def forward(self, images):
        return super().forward(images)
"""
EDITS = [
    ("stride=2", "stride=1"),
    ("padding=1", "padding=2, dilation=2"),
    ("0.01", "0.5"),
    ("MaxPool2d(2)", "MaxPool2d(4)"),
    ("forward(images)", "forward(images) * 2"),
]
FEATURE_SETTINGS = {"features.backbones": ["edited:Network"], "features.optimizers": []}


@pytest.fixture
def network_editor(monkeypatch):
    def define_module(old="", new=""):
        module = ModuleType("edited")
        monkeypatch.setitem(sys.modules, "edited", module)
        exec(SOURCE.replace(old, new), vars(module))

    define_module()
    return define_module


def downgrade_to_format_1(bundle_directory):
    path = bundle_directory / "bundle.json"
    metadata = json.loads(path.read_text()) | {"format": 1}
    for member in metadata["members"]:
        del member["probe"], member["preprocess"]["version"]
        member["layers"] = member["layers"].partition(":")[0]
    path.write_text(json.dumps(metadata))


@pytest.mark.parametrize("scenario", ["moved", "format 1 in its run", "features"])
def test_bundle_rejects_changed_code_but_accepts_added_comment(
    phantom_table, tmp_path, network_editor, scenario
):
    settings = {"stages.sizes": [32], "open_test": False}
    if scenario == "features":
        settings |= FEATURE_SETTINGS | {"cluster.ray": False, "report.figures": False}
        result = bubblenet.run(
            out=tmp_path / "run", data=phantom_table, settings=settings, quiet=True
        )
    else:
        settings |= {"model.backbone": "edited:Network"}
        result = run_quick_search(tmp_path / "run", phantom_table, settings, trials=1)
    model = result.model.rename(tmp_path / "moved") if scenario == "moved" else result.model
    if scenario == "format 1 in its run":
        downgrade_to_format_1(model)
    scan = next(phantom_table.parent.glob("ring/*.png"))
    for edit in EDITS:
        network_editor(*edit)
        with pytest.raises(bubblenet.InputError, match="Restore its code"):
            bubblenet.load(model).predict(scan)
    network_editor("class Network", "# A comment.\nclass Network")
    assert bubblenet.load(model).predict(scan).labels
