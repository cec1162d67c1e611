"""Write synthetic BraTS cases, each a brain with an off-centre tumour, on any voxel grid."""

import nibabel
import numpy as np

# By BraTS year: the file name separator, the modality suffixes and the enhancing tumour's label.
NAMING_SCHEMES = {
    2018: ("_", ["flair", "t1", "t1ce", "t2"], 4),
    2023: ("-", ["t2f", "t1n", "t1c", "t2w"], 3),
}
EXTENTS_MM = np.array([96, 108, 84])
DEFAULT_AXES = np.diag([3.0, 3, 3])
# For each modality, the intensities of brain, oedema, necrosis and enhancing tumour.
INTENSITIES = [(100, 220, 150, 180), (100, 80, 40, 90), (100, 80, 40, 240), (100, 180, 240, 150)]


def write_case(root, name, seed, axes=DEFAULT_AXES, year=2018):
    """Write a case and return its directory. `axes` is the 3 x 3 linear part of the affine."""
    rng = np.random.default_rng(seed)
    separator, suffixes, enhancing_label = NAMING_SCHEMES[year]
    shape = np.rint(EXTENTS_MM[np.abs(axes).argmax(0)] / np.linalg.norm(axes, axis=0)).astype(int)
    affine = nibabel.affines.from_matvec(axes, -axes @ (shape - 1) / 2)
    coordinates = nibabel.affines.apply_affine(affine, np.moveaxis(np.indices(shape), 0, 3))
    brain = np.linalg.norm(coordinates / (0.45 * EXTENTS_MM), axis=3) < 1
    centre = rng.choice([-1, 1], 3) * rng.uniform(8, 13, 3)
    distance = np.linalg.norm(coordinates - centre, axis=3) / rng.uniform(17, 21)
    tissue = np.select([distance < 0.4, distance < 0.7, distance < 1], [2, 3, 1]) * brain
    volumes = {"seg": np.array([0, 2, 1, enhancing_label])[tissue]}
    for suffix, intensities in zip(suffixes, INTENSITIES, strict=True):
        volumes[suffix] = (np.array(intensities)[tissue] + rng.normal(0, 8, shape)) * brain
    directory = root / name
    directory.mkdir(parents=True, exist_ok=True)
    for suffix, volume in volumes.items():
        image = nibabel.Nifti1Image(volume.astype(np.int16), affine)
        image.to_filename(directory / f"{name}{separator}{suffix}.nii.gz")
    return directory


def write_cases(root, count, **options):
    """Write the cases case00, case01 and so on, and return `root`."""
    for index in range(count):
        write_case(root, f"case{index:02}", index, **options)
    return root


def rewrite_volume(path, transform=lambda volume: volume, shift_mm=0.0):
    """Apply `transform` to a file's voxels, and translate its grid along the x axis."""
    image = nibabel.load(path)
    affine = image.affine.copy()
    affine[0, 3] += shift_mm
    nibabel.Nifti1Image(transform(image.get_fdata()), affine).to_filename(path)
