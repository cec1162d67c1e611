"""Tests that every ID source links images, and that counters and placeholders do not."""

import itertools
import random

import numpy as np
import pytest
from scan_files import encode_dicom, encode_image, encode_nifti, write_file
from scipy.cluster.hierarchy import DisjointSet
from support import write_csv
from volume_files import write_case

import bubblenet
from bubblenet import InputError
from bubblenet.config.layers import load_settings
from bubblenet.config.validation import validate_config
from bubblenet.data.identity.patients import compute_id_digest
from bubblenet.data.readers.manifest_reader import read_manifest
from bubblenet.experiment.inputs import read_data

PATIENT_COUNT = 24
IMAGES_PER_PATIENT = 4


def write_table(root, get_cells, get_content=lambda patient, image: b""):
    """Write a table and its images. Each file name starts with the true patient index."""
    rows = []
    for patient, image in itertools.product(range(PATIENT_COUNT), range(IMAGES_PER_PATIENT)):
        path = write_file(root / f"{patient}_{image}.png", get_content(patient, image))
        rows.append({"path": path.name, "label": "ab"[patient % 2], **get_cells(patient, image)})
    return write_csv(root / "labels.csv", rows)


def write_tree(root, template):
    """Write 4 images for each of 12 patients, and return a function from path to true patient."""
    patients = {}
    for patient, image in itertools.product(range(12), range(4)):
        name = template.format(
            patient=patient,
            long_id=9000 + patient,
            image=image,
            view=image % 2,
            site=patient // 2 % 2,
            label="ab"[patient % 2],
        )
        patients[write_file(root / name, b"")] = patient
    return patients.get


def encode_random_dicom(patient_id, seed):
    pixels = np.random.default_rng(seed).integers(0, 4000, (24, 24), np.uint16)
    return encode_dicom(pixels, PatientID=patient_id)


def parse_patient(path):
    return path.name.split("_")[0]


def assert_groups_match(samples, get_patient=parse_patient):
    """Assert that the groups are non-empty and correspond one-to-one to the true patients."""
    pairs = {(get_patient(sample.path), sample.group) for sample in samples}
    assert all(group for _, group in pairs)
    assert len({patient for patient, _ in pairs}) == len(pairs)
    assert len({group for _, group in pairs}) == len(pairs)


@pytest.mark.parametrize(
    "exam_heading", ["case_id", "Study ID", "AccessionNumber", "exam", "lesion_id"]
)
@pytest.mark.parametrize(
    "patient_heading", ["mrn", "Patient No.", "person_id", "NHS number", "subject"]
)
def test_assign_patients_combines_id_columns(tmp_path, exam_heading, patient_heading):
    def get_cells(patient, image):
        return {exam_heading: f"E{patient}-{image // 2}", patient_heading: 100 + patient}

    manifest = read_manifest(write_table(tmp_path, get_cells))
    assert_groups_match(manifest.samples)
    assert manifest.patients_from == "table"
    assert manifest.patients_guessed is False


@pytest.mark.parametrize("heading", ["lesion_id", "StudyInstanceUID", "slide", "knee_id", "ID"])
def test_exam_column_groups_images_without_patient_ids(tmp_path, heading):
    table = write_table(tmp_path, lambda patient, image: {heading: f"{patient:03}"})
    manifest = read_manifest(table)
    assert_groups_match(manifest.samples)
    assert manifest.patients_from is None


@pytest.mark.parametrize("primary_heading", ["patient", "case_id"])
@pytest.mark.parametrize(
    ("heading", "get_value"),
    [
        ("lesion_id", lambda patient, image: 1 + image % 2),
        ("lesion_id", lambda patient, image: "L2" if patient < 3 and image > 1 else "L1"),
        ("lesion_id", lambda patient, image: "1" if patient < 4 else ""),
        ("study", lambda patient, image: 1),
        ("study_id", lambda patient, image: f"TRIAL-{patient % 3}00"),
        ("visit_id", lambda patient, image: f"M{(patient + 6 * image) % 7:02}"),
        ("series_number", lambda patient, image: 100 + patient % 12),
        ("accession", lambda patient, image: "PENDING" if patient % 2 else f"A{patient}-{image}"),
        ("accession", lambda patient, image: "#N/A" if patient < 3 else f"A{patient}"),
        ("mrn", lambda patient, image: "000000" if patient < 12 else 500 + patient),
        ("mrn", lambda patient, image: "ANON01"),
        ("scanner_id", lambda patient, image: patient % 12),
        ("lesion", lambda patient, image: "abcdefghijkl"[patient % 12]),
    ],
)
def test_assign_patients_ignores_counters_and_placeholders(
    tmp_path, primary_heading, heading, get_value
):
    def get_cells(patient, image):
        return {primary_heading: f"P{patient}", heading: get_value(patient, image)}

    samples = read_manifest(write_table(tmp_path, get_cells)).samples
    assert all(sample.group == f"P{parse_patient(sample.path)}" for sample in samples)


@pytest.mark.parametrize("cells", [{"patient": "ANON01"}, {"case_id": 1}, {"patient": "Anonymous"}])
def test_assign_patients_ignores_constant_primary_column(tmp_path, cells):
    table = write_table(tmp_path, lambda patient, image: cells | {"mrn": 100 + patient})
    assert_groups_match(read_manifest(table).samples)


def test_assign_patients_prefers_patient_column_to_case_counter(tmp_path):
    table = write_table(tmp_path, lambda patient, image: {"case_id": image, "mrn": 100 + patient})
    manifest = read_manifest(table)
    assert_groups_match(manifest.samples)
    assert manifest.ignored_ids == ("the column 'case_id'",)


@pytest.mark.parametrize("seed", range(5))
def test_assign_patients_returns_connected_components_of_all_columns(tmp_path, seed):
    rng = random.Random(seed)
    expected = DisjointSet(map(str, range(PATIENT_COUNT)))
    shared_accessions = {}
    for image_index in range(3):
        first, second = rng.sample(range(PATIENT_COUNT), 2)
        shared_accessions[first, image_index] = f"X{image_index}00"
        shared_accessions[second, image_index] = f"X{image_index}00"
        expected.merge(str(first), str(second))

    def get_cells(patient, image):
        accession = shared_accessions.get((patient, image), f"A{patient}-{image}")
        return {"patient": patient, "accession": accession}

    samples = read_manifest(write_table(tmp_path, get_cells)).samples
    assert_groups_match(samples, lambda path: expected[parse_patient(path)])


@pytest.mark.parametrize("heading", ["case_id", "subject_id", "accession"])
def test_dicom_ids_link_table_ids_and_are_omitted_from_audit(tmp_path, heading):
    table = write_table(
        tmp_path,
        lambda patient, image: {heading: f"E{patient}-{image}"},
        lambda patient, image: encode_random_dicom(f"Secret{patient}", [patient, image]),
    )
    samples = read_manifest(table).samples
    assert_groups_match(samples)
    digest = compute_id_digest("secret0")
    assert f"dicom:{digest}" in samples[0].identifiers
    result = bubblenet.audit(table, out=tmp_path / "out", quiet=True)
    output = b"".join(path.read_bytes() for path in result.folder.iterdir() if path.is_file())
    assert b"secret" not in output.lower()
    assert digest.encode() not in output
    assert b"No identified patient or duplicate is in more than one split" in output


@pytest.mark.parametrize("get_id", [lambda patient: "X1", lambda patient: f"SITE{patient % 3}"])
def test_assign_patients_ignores_anonymised_dicom_ids(tmp_path, get_id):
    table = write_table(
        tmp_path,
        lambda patient, image: {"patient": patient},
        lambda patient, image: encode_dicom(PatientID=get_id(patient)),
    )
    assert_groups_match(read_manifest(table).samples)


def test_identifiers_match_across_tables_and_spellings(tmp_path):
    first_table = write_table(
        tmp_path / "a", lambda patient, image: {"patient": f"{patient}.0", "lesion_id": 1}
    )
    second_table = write_table(tmp_path / "b", lambda patient, image: {"MRN": patient})
    first_identifiers = [sample.identifiers for sample in read_manifest(first_table).samples]
    second_identifiers = [sample.identifiers for sample in read_manifest(second_table).samples]
    assert first_identifiers == second_identifiers
    assert first_identifiers[0] == (f"table:{compute_id_digest('0')}",)


@pytest.mark.parametrize(
    "template",
    [
        "{label}/SOB/{label}_type{site}/SOB_B_A_14-{long_id}/{view}00X/{image}.png",
        "{label}/SOB/type{view}/SOB_M_D{view}_14-{long_id}A/40X/{image}.png",
        "{label}/site{site}/{long_id}/{image}.png",
        "{label}/images/{patient}/series{view}/{image}.png",
        "{label}/view{view}/patient_{patient}/study1/{image}.png",
        "train/{label}/north/P{patient}/{image}.png",
        "{long_id}/{view}/{image}.png",
        "site{site}/patient{patient}/{label}/{image}.png",
        "{patient}/{label}/{image}.png",
        "train/patient{patient}/visit{view}/{label}/{image}.png",
    ],
)
def test_read_manifest_finds_nested_patient_directories(tmp_path, template):
    get_patient = write_tree(tmp_path, template)
    manifest = read_manifest(tmp_path)
    assert_groups_match(manifest.samples, get_patient)
    assert len({sample.label for sample in manifest.samples}) == 2
    assert manifest.patients_guessed


@pytest.mark.parametrize(
    "template",
    [
        "{patient}/{view}00X/{image}.png",
        "grade{patient}/t1/{image}.png",
        "{label}/{view}/{image}.png",
    ],
)
def test_read_manifest_does_not_treat_class_directories_as_patients(tmp_path, template):
    write_tree(tmp_path, template)
    samples = read_manifest(tmp_path).samples
    assert all(sample.label == sample.path.parts[-3] and not sample.group for sample in samples)


def test_read_manifest_rejects_patient_directories_without_classes(tmp_path):
    write_tree(tmp_path, "patient{patient}/t1/{image}.png")
    with pytest.raises(InputError, match="one directory per patient"):
        read_manifest(tmp_path)


@pytest.mark.parametrize(
    ("template", "heading"),
    [
        ("im/patient{patient}/study{view}/{image}.png", "case_id"),
        ("{label}/{long_id}/{image}.png", "note"),
    ],
)
def test_read_manifest_finds_patient_directories_in_table_paths(tmp_path, template, heading):
    get_patient = write_tree(tmp_path, template)
    rows = [
        {"path": path, "label": "ab"[get_patient(path) % 2], heading: index}
        for index, path in enumerate(sorted(tmp_path.rglob("*.png")))
    ]
    assert_groups_match(read_manifest(write_csv(tmp_path / "t.csv", rows)).samples, get_patient)


@pytest.mark.parametrize(
    ("template", "sequences"),
    [
        ("STUDY-{patient:04}_{sequence}", ["T1c_bias", "T2_bias", "FLAIR_bias"]),
        ("STUDY-{patient:04}_{sequence}", ["DTI_eddy_FA", "perf", "T1_2", "b1000"]),
        ("case{patient}-{sequence}", ["native", "portal", "delayed"]),
        ("{sequence}_{patient:03}", ["T1", "T2w", "ADC"]),
        ("site1_{sequence}_{patient:03}", ["CT", "PET"]),
        ("UPENN-GBM-{patient:05}_{sequence}", ["11_T1GD", "21_T1GD_unstripped"]),
        ("TCGA-02-{patient:04}_{sequence}", ["1996.07.13_t1", "1997.01.02_flair"]),
        ("BraTS-GLI-{patient:05}-{sequence}", ["000-t1c", "001-t2f"]),
        ("{sequence}/ID{patient}", ["T1", "FLAIR"]),
        ("run{patient}{sequence}", [""]),
        ("P{patient:03}{sequence}", ["T1", "FLAIR"]),
        ("{patient}_{sequence}", ["ep2d_diff", "t1_mprage_sag_p2_iso", "tse_tra_512", "C+A"]),
        ("img_x{patient}{sequence}", [""]),
        ("study101_T1_{patient}{sequence}", [""]),
        ("Brats18_2013_{patient}_1_{sequence}", ["t1", "t2_norm"]),
        ("scan_2020_{patient}{sequence}", [""]),
    ],
)
def test_volume_names_group_sequences_by_patient(tmp_path, template, sequences):
    content = encode_nifti()
    patients = {}
    for patient, sequence in itertools.product(range(10, 22), sequences):
        label = "ab"[patient % 2]
        stem = template.format(patient=patient, sequence=sequence)
        patients[write_file(tmp_path / label / f"{stem}.nii.gz", content)] = patient
    assert_groups_match(read_manifest(tmp_path).samples, patients.get)


@pytest.mark.parametrize(
    "template",
    [
        "sub-{patient}_ses-{visit}",
        "patient{patient}/visit{visit}",
        "{patient}/exam{patient}{visit}",
        "ID{patient}_{visit}",
        "all/P{patient}/x{visit}{patient}",
    ],
)
def test_read_data_groups_segmentation_cases_by_patient(tmp_path, template):
    patients = {}
    for patient, visit in itertools.product(range(101, 106), range(2)):
        parent, _, name = template.format(patient=patient, visit=visit).rpartition("/")
        patients[write_case(tmp_path / parent, name, 0, np.diag([12.0] * 3))] = patient
    manifest = read_data(validate_config(load_settings("unet3d", {"data.path": tmp_path})))
    assert_groups_match(manifest.samples, lambda path: patients[path.parent])
    assert manifest.patients_guessed


def test_audit_warns_about_inferred_patients(tmp_path):
    rng = np.random.default_rng(0)
    for patient in range(12):
        pixels = rng.integers(0, 255, (24, 24), np.uint8)
        write_file(tmp_path / f"data/{'ab'[patient % 2]}/{patient}/1.png", encode_image(pixels))
    for source, output_name in (("data", "first"), ("first/split.csv", "second")):
        result = bubblenet.audit(tmp_path / source, out=tmp_path / output_name, quiet=True)
        report = result.report.read_text()
        assert "No identified patient or duplicate" not in report
        assert "one patient may be in several splits" in report
