import cv2
import numpy as np
import pytest
from support import run_quick_search, write_csv

import bubblenet
from bubblenet.data.dataset import Subset
from bubblenet.data.imaging.laterality import has_lateral_labels


def create_organ(rng):
    texture = cv2.GaussianBlur(rng.normal(size=(48, 48)), (0, 0), 1)
    organ = cv2.circle(np.zeros((48, 48)), (24, 24), 20, 1, -1)
    return (organ * (85 + 10 * texture / texture.std())).astype(np.uint8)


def add_lesion(image, rng, columns):
    return cv2.circle(image, (int(rng.integers(*columns)), int(rng.integers(16, 32))), 3, 170, -1)


def create_lateral_image(rng, label):
    return add_lesion(create_organ(rng), rng, [(12, 20), (28, 36)][label])


def create_lateral_or_normal_image(rng, label):
    return create_organ(rng) if label == 2 else create_lateral_image(rng, label)


def create_lesion_image(rng, label):
    return add_lesion(create_organ(rng), rng, (12, 36)) if label else create_organ(rng)


def create_asymmetric_anatomy_image(rng, label):
    return cv2.rectangle(create_lesion_image(rng, label), (30, 34), (40, 40), 200, -1)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("create_image", "class_count", "expected"),
    [
        (create_lateral_image, 2, True),
        (create_lateral_or_normal_image, 3, True),
        (create_lesion_image, 2, False),
        (create_asymmetric_anatomy_image, 2, False),
        (lambda rng, label: create_organ(rng), 4, False),
    ],
)
def test_has_lateral_labels_detects_only_side_dependent_classes(
    create_image, class_count, expected, seed
):
    rng = np.random.default_rng(seed)
    rows = np.arange(60 * class_count)
    labels = rows // 3 % class_count
    images = np.array([create_image(rng, label) for label in labels])[..., None]
    assert has_lateral_labels(images, Subset(rows, labels, rows // 3)) is expected


@pytest.mark.parametrize(("settings", "expected"), [({}, False), ({"augment.flip": True}, True)])
def test_run_disables_flips_for_lateral_labels_by_default(settings, expected, tmp_path):
    rng = np.random.default_rng(0)
    rows = []
    for index in range(60):
        cv2.imwrite(str(tmp_path / f"{index}.png"), create_lateral_image(rng, index % 2))
        rows.append({"path": f"{index}.png", "label": "ab"[index % 2], "patient": index})
    table = write_csv(tmp_path / "labels.csv", rows)
    settings = settings | {"stages.sizes": [32]}
    for _ in ("started", "resumed"):
        result = run_quick_search(tmp_path / "run", table, settings, trials=1)
        assert bubblenet.load(result.model).metadata.members[0].flip_tta is expected
