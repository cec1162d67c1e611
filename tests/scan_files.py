"""Encode small files in each supported format, for the readers' tests."""

import gzip
import io

import h5py
import imagecodecs
import nibabel
import numpy as np
import openpyxl
import scipy.io
from PIL import Image
from pydicom import Dataset, FileMetaDataset, encaps, uid

RAMP = np.tile(np.linspace(0, 255, 64).round().astype(np.uint8), (32, 1))
RAMP_12_BIT = RAMP.astype(np.uint16) * 16
FRAME_ENCODERS = {
    uid.JPEGLosslessSV1: lambda pixels: imagecodecs.jpeg8_encode(
        pixels, lossless=True, bitspersample=16
    ),
    uid.JPEGLSLossless: imagecodecs.jpegls_encode,
    uid.JPEG2000Lossless: lambda pixels: imagecodecs.jpeg2k_encode(pixels, codecformat="j2k"),
    uid.MPEG2MPML: lambda pixels: b"mpeg",
}


def write_file(path, content):
    """Write `content`, creating the parent directories, and return `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


def encode_image(image, format_name="PNG", **options):
    """Encode an array or a Pillow image with Pillow."""
    if isinstance(image, np.ndarray):
        image = Image.fromarray(image)
    buffer = io.BytesIO()
    image.save(buffer, format_name, **options)
    return buffer.getvalue()


def create_dicom_item(**attributes):
    dataset = Dataset()
    dataset.update(attributes)
    return dataset


def encode_dicom(
    pixels=RAMP_12_BIT, syntax=uid.ExplicitVRLittleEndian, omit_file_meta=False, **attributes
):
    """Encode an MR image. `attributes` override the defaults, and `pixels` may be None."""
    dataset = create_dicom_item(SOPClassUID=uid.MRImageStorage, SOPInstanceUID="1.2.3")
    dataset.file_meta = FileMetaDataset()
    if pixels is not None:
        photometric = "RGB" if pixels.shape[-1] == 3 else "MONOCHROME2"
        bit_count = 8 * pixels.itemsize
        dataset.set_pixel_data(pixels, photometric, bit_count, generate_instance_uid=False)
    dataset.file_meta.TransferSyntaxUID = syntax
    if syntax in FRAME_ENCODERS:
        frame = FRAME_ENCODERS[syntax](pixels.view(f"u{pixels.itemsize}"))
        dataset.PixelData = encaps.encapsulate([bytes(frame)])
        dataset["PixelData"].VR = "OB"
    dataset.update(attributes)
    buffer = io.BytesIO()
    if omit_file_meta:
        del dataset.file_meta
        dataset.save_as(buffer, implicit_vr=syntax.is_implicit_VR, little_endian=True)
    else:
        dataset.save_as(buffer, enforce_file_format=True)
    return buffer.getvalue()


def encode_nifti(volume=None, spacing=(1, 1, 1), compress=True, image_class=nibabel.Nifti1Image):
    """Encode a volume in RAS order. The default volume has 4 slices."""
    if volume is None:
        volume = np.arange(120, dtype=np.int16).reshape(6, 5, 4)
    content = image_class(volume, np.diag([*spacing, 1])).to_bytes()
    return gzip.compress(content, mtime=0) if compress else content


def encode_matlab(version="7.3", label=2, patient="MR040240B", image=RAMP_12_BIT, name="cjdata"):
    """Encode a Figshare struct called `name`, for MAT-file `version` "6", "7" or "7.3"."""
    fields = {"label": float(label), "PID": patient, "image": image, "tumorMask": image > 2000}
    buffer = io.BytesIO()
    if version != "7.3":
        scipy.io.savemat(buffer, {"other": 1, name: fields}, do_compression=version == "7")
        return b"MATLAB 5.0 MAT-file".ljust(116) + buffer.getvalue()[116:]
    fields["PID"] = np.array([ord(character) for character in patient], np.uint16)
    fields["tumorMask"] = fields["tumorMask"].astype(np.uint8)
    with h5py.File(buffer, "w", userblock_size=512) as file:
        for field, value in fields.items():
            file.create_dataset(f"{name}/{field}", data=np.atleast_2d(value).T, compression="gzip")
    return b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM" + buffer.getvalue()[128:]


def encode_workbook(rows_by_sheet, edit_workbook=lambda workbook: None):
    """Encode an .xlsx file. `edit_workbook` may modify the openpyxl workbook before it is saved."""
    workbook = openpyxl.Workbook()
    workbook.remove(workbook.active)
    for name, rows in rows_by_sheet.items():
        sheet = workbook.create_sheet(name)
        for row in rows:
            sheet.append(row)
    edit_workbook(workbook)
    buffer = io.BytesIO()
    workbook.save(buffer)
    return buffer.getvalue()
