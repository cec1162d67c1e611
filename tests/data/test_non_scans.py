"""Tests that masks and bubblenet's output directories are not read as scans."""

import shutil

import cv2
import numpy as np
import pytest
from scan_files import encode_image, write_file
from support import create_textured_head

from bubblenet import InputError
from bubblenet.data.readers.directory_tree import collect_images
from bubblenet.data.readers.manifest_reader import read_manifest

MASK = cv2.circle(np.zeros((64, 64), np.uint8), (30, 30), 12, 255, -1)


def write_scans(directory):
    return [
        write_file(directory / f"scan{index}.png", encode_image(create_textured_head(index)))
        for index in range(2)
    ]


@pytest.mark.parametrize(
    "name",
    [
        "scan0_mask.png",
        "scan0-SEG.png",
        "masks/scan0.png",
        "scan0_label.jpg",
        "scan0_lesion.png",
        "scan0TumourMask.png",
        "ground_truth/scan0.png",
    ],
)
def test_readers_skip_masks_for_prediction_and_training(tmp_path, name):
    scans = write_scans(tmp_path / "a")
    mask = write_file(tmp_path / "a" / name, encode_image(MASK, "JPEG" if "jpg" in name else "PNG"))
    assert collect_images([tmp_path / "a"]) == collect_images([*scans, mask]) == scans
    assert collect_images([mask]) == [mask]
    write_scans(tmp_path / "b")
    assert [sample.path for sample in read_manifest(tmp_path).samples if sample.reason] == [mask]


def test_collect_images_keeps_scans_with_ambiguous_names(tmp_path):
    write_scans(tmp_path)
    for name in ("scan0_roi.png", "scan1_flipped.png", "labelled/3.png"):
        write_file(tmp_path / name, encode_image(create_textured_head(5)))
    assert len(collect_images([tmp_path])) == 5


def test_collect_images_rejects_directory_of_masks(tmp_path):
    write_file(tmp_path / "masks/1.png", encode_image(MASK))
    with pytest.raises(InputError, match="Every image was identified as a mask"):
        collect_images([tmp_path / "masks"])


@pytest.mark.parametrize("name", ["runs/first", "out", "a/out"])
def test_readers_skip_run_directory_inside_data_directory(completed_run, tmp_path, name):
    scans = write_scans(tmp_path / "a") + write_scans(tmp_path / "b")
    write_scans(shutil.copytree(completed_run.folder, tmp_path / name) / "figures")
    assert (
        [sample.path for sample in read_manifest(tmp_path).samples]
        == collect_images([tmp_path])
        == scans
    )


@pytest.mark.parametrize(
    "markers",
    [
        [".bubblenet-outputs"],
        [".evaluation"],
        ["comparison.json", ".lock"],
        ["audit.json", "audit.html"],
    ],
)
def test_collect_images_skips_output_directories(tmp_path, markers):
    scans = write_scans(tmp_path / "a")
    write_file(tmp_path / "a/audit.json", b"{}")
    write_scans(tmp_path / "out/figures")
    for marker in markers:
        write_file(tmp_path / "out" / marker, b"")
    assert collect_images([tmp_path]) == scans


def test_collect_images_skips_overlay_directory_unless_it_contains_scans(tmp_path):
    scans = write_scans(tmp_path / "a")
    write_file(tmp_path / "overlays/1-scan0.png", encode_image(create_textured_head(0)))
    write_file(tmp_path / ".overlays.bubblenet-overlays", b"")
    assert collect_images([tmp_path]) == scans
    assert set(write_scans(tmp_path / "overlays")) < set(collect_images([tmp_path]))
