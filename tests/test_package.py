"""The public attributes and metadata of the `bubblenet` package."""

import subprocess
import sys
from importlib.resources import files

import pytest
from packaging.version import Version

import bubblenet

RESULT_TYPE_NAMES = ["AuditResult", "Bundle", "Comparison", "Estimate", "Predictions", "Result"]


def test_version_is_normalized_pep_440():
    assert str(Version(bubblenet.__version__)) == bubblenet.__version__


def test_package_contains_typing_marker():
    assert files("bubblenet").joinpath("py.typed").is_file()


def test_import_loads_no_heavy_library():
    script = "import sys, bubblenet; print(*sys.modules)"
    module_names = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert {"numpy", "pydantic", "ray", "torch"}.isdisjoint(module_names)


@pytest.mark.parametrize("name", RESULT_TYPE_NAMES)
def test_package_exports_result_type_lazily(name):
    assert name in bubblenet.__all__
    assert name not in vars(bubblenet)
    result_type = getattr(bubblenet, name)
    assert isinstance(result_type, type)
    assert result_type.__name__ == name


def test_package_defines_every_exported_name():
    assert [name for name in bubblenet.__all__ if not hasattr(bubblenet, name)] == []


def test_package_raises_attribute_error_for_unknown_name():
    with pytest.raises(AttributeError, match="no attribute 'Results'"):
        _ = bubblenet.Results


def test_run_and_load_return_exported_types(completed_run, phantom_table):
    bundle = bubblenet.load(completed_run.model)
    assert isinstance(completed_run, bubblenet.Result)
    assert isinstance(bundle, bubblenet.Bundle)
    assert isinstance(bundle.predict(phantom_table.parent / "ring"), bubblenet.Predictions)
