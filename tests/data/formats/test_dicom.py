import io
import struct
from pathlib import Path

import numpy as np
import pytest
from pydicom import dcmread, encaps, uid
from pydicom.data import get_testdata_file
from scan_files import RAMP, RAMP_12_BIT, create_dicom_item, encode_dicom, encode_image, write_file

from bubblenet.data.formats import dicom as dicom_reader
from bubblenet.data.formats import read_scans
from bubblenet.data.imaging.decode_settings import Decoding
from bubblenet.data.imaging.images import UnreadableImageError
from bubblenet.data.readers.manifest_reader import read_manifest

VALUES = np.array([[0, 100, 200, 300]], np.uint16)
FRAMES = np.stack([VALUES, VALUES // 3])


@pytest.fixture
def dicom_decoder(tmp_path):
    return lambda content: [
        scan.pixels for scan in read_scans(write_file(tmp_path / "IM1", content))
    ]


@pytest.mark.parametrize(
    ("attributes", "expected"),
    [
        ({}, [0, 85, 170, 255]),
        ({"PhotometricInterpretation": "MONOCHROME1"}, [255, 170, 85, 0]),
        ({"RescaleSlope": -2, "RescaleIntercept": 7}, [255, 170, 85, 0]),
        ({"WindowCenter": [128, 9], "WindowWidth": [256, 9]}, [0, 100, 200, 255]),
        ({"WindowCenter": 128, "WindowWidth": 0}, [0, 85, 170, 255]),
        ({"WindowCenter": "", "WindowWidth": ""}, [0, 85, 170, 255]),
        (
            {
                "RescaleSlope": 2,
                "RescaleIntercept": -1024,
                "WindowCenter": -796,
                "WindowWidth": 256,
            },
            [0, 100, 255, 255],
        ),
        (
            {"WindowCenter": 128, "WindowWidth": 256, "PhotometricInterpretation": "MONOCHROME1"},
            [255, 155, 55, 0],
        ),
        (
            {"WindowCenter": 200, "WindowWidth": 400, "VOILUTFunction": "SIGMOID"},
            [30, 69, 128, 186],
        ),
    ],
)
def test_greyscale_pipeline_applies_rescale_window_and_inversion(
    dicom_decoder, attributes, expected
):
    assert dicom_decoder(encode_dicom(VALUES, **attributes))[0].tolist() == [expected]


def test_voi_lut_takes_precedence_over_window(dicom_decoder):
    table = create_dicom_item(LUTDescriptor=[2, 100, 8])
    table.add_new("LUTData", "US", [10, 90])
    content = encode_dicom(VALUES, VOILUTSequence=[table], WindowCenter=1, WindowWidth=5)
    assert dicom_decoder(content)[0].tolist() == [[10, 10, 90, 90]]


def test_read_scans_uses_one_scale_for_frames_without_windows(dicom_decoder):
    assert [pixels.max() for pixels in dicom_decoder(encode_dicom(FRAMES))] == [255, 85]


def test_read_scans_applies_per_frame_windows(dicom_decoder):
    scale = create_dicom_item(
        PixelValueTransformationSequence=[create_dicom_item(RescaleSlope=2, RescaleIntercept=0)]
    )
    windows = [create_dicom_item(WindowCenter=centre, WindowWidth=256) for centre in (628, 128)]
    frame_groups = [create_dicom_item(FrameVOILUTSequence=[window]) for window in windows]
    content = encode_dicom(
        FRAMES,
        SharedFunctionalGroupsSequence=[scale],
        PerFrameFunctionalGroupsSequence=frame_groups,
    )
    assert [pixels.max() for pixels in dicom_decoder(content)] == [100, 200]


@pytest.mark.parametrize("is_signed", [False, True])
@pytest.mark.parametrize(
    ("syntax", "omit_file_meta"),
    [
        (uid.ImplicitVRLittleEndian, True),
        (uid.ExplicitVRLittleEndian, True),
        (uid.DeflatedExplicitVRLittleEndian, False),
        (uid.JPEGLosslessSV1, False),
        (uid.JPEGLSLossless, False),
    ],
)
def test_read_scans_decodes_all_transfer_syntaxes_identically(
    dicom_decoder, syntax, omit_file_meta, is_signed
):
    pixels = RAMP_12_BIT.astype(np.int16) - 1000 if is_signed else RAMP_12_BIT
    np.testing.assert_array_equal(
        dicom_decoder(encode_dicom(pixels, syntax, omit_file_meta))[0], RAMP
    )


@pytest.mark.parametrize(
    ("name", "reference_name"),
    [
        ("MR_small_jp2klossless", "MR_small"),
        ("MR_small_RLE", "MR_small"),
        ("MR_small_bigendian", "MR_small"),
        ("SC_rgb_jpeg_gdcm", "SC_rgb_rle"),
        ("SC_rgb_jls_lossy_line", "SC_rgb_rle"),
        ("SC_rgb_dcmtk_+eb+cy+n1", "SC_rgb_rle"),
    ],
)
def test_read_scans_matches_reference_for_third_party_files(dicom_decoder, name, reference_name):
    def decode_sample(sample_name):
        path = Path(get_testdata_file(f"{sample_name}.dcm", download=False))
        return dicom_decoder(path.read_bytes())[0].astype(int)

    tolerance = 4 if "rgb" in name else 1e-9
    assert np.abs(decode_sample(name) - decode_sample(reference_name)).mean() < tolerance


def test_read_scans_applies_colour_palette(dicom_decoder):
    attributes = {"PhotometricInterpretation": "PALETTE COLOR"}
    for colour, intensity in {"Red": 200, "Green": 50, "Blue": 10}.items():
        attributes[f"{colour}PaletteColorLookupTableDescriptor"] = [2, 0, 16]
        attributes[f"{colour}PaletteColorLookupTableData"] = struct.pack("<HH", 0, intensity * 257)
    content = encode_dicom(np.array([[0, 1]], np.uint8), **attributes)
    assert dicom_decoder(content)[0].tolist() == [[[0, 0, 0], [200, 50, 10]]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"Rows": 60_000, "Columns": 60_000}, "100,000,000 pixels"),
        ({"NumberOfFrames": 2_000_000}, "5,000 slices"),
        ({"Rows": 9000, "Columns": 9000, "NumberOfFrames": 50}, "1 GiB"),
        ({"Rows": 33}, "corrupt"),
        ({"Rows": 2, "syntax": uid.JPEGLSLossless}, "corrupt"),
        ({"syntax": uid.MPEG2MPML}, "compressed with MPEG2.*export it uncompressed"),
    ],
)
def test_read_scans_reports_why_dicom_is_unreadable(dicom_decoder, options, message):
    with pytest.raises(UnreadableImageError, match=message):
        dicom_decoder(encode_dicom(**options))


def test_read_scans_limits_inflated_size(dicom_decoder, monkeypatch):
    content = encode_dicom(np.zeros((400, 400), np.uint8), uid.DeflatedExplicitVRLittleEndian)
    monkeypatch.setattr(dicom_reader, "MAX_BYTES", 100_000)
    with pytest.raises(UnreadableImageError, match="when decompressed"):
        dicom_decoder(content)


def test_read_manifest_detects_dicom_by_content(tmp_path):
    write_file(tmp_path / "a/1.2.840.113619.2.5", encode_dicom())
    write_file(tmp_path / "a/README", b"Not an image")
    write_file(
        tmp_path / "a/DICOMDIR", encode_dicom(None, SOPClassUID=uid.MediaStorageDirectoryStorage)
    )
    write_file(
        tmp_path / "b/IM1", encode_dicom(np.stack([RAMP_12_BIT, RAMP_12_BIT]), omit_file_meta=True)
    )
    write_file(tmp_path / "b/IM2", encode_dicom(None))  # Truncated: the audit reports it.
    write_file(tmp_path / "b/SG1", encode_dicom(SOPClassUID=uid.SegmentationStorage))
    write_file(tmp_path / "b/SR1", encode_dicom(None, SOPClassUID=uid.BasicTextSRStorage))
    samples = read_manifest(tmp_path).samples
    assert [(sample.path.name, sample.slice, sample.reason) for sample in samples] == [
        ("1.2.840.113619.2.5", None, ""),
        ("IM1", 0, ""),
        ("IM1", 1, ""),
        ("IM2", None, ""),
        ("SG1", None, "a DICOM object that is not a scan"),
        ("SR1", None, "a DICOM object that is not a scan"),
    ]


def encode_lut_dicom(entries, descriptor, pixels, representation="OW", **attributes):
    table = create_dicom_item()
    table.add_new("LUTDescriptor", "US", descriptor)
    data = entries.tobytes() if representation == "OW" else entries.tolist()
    table.add_new("LUTData", representation, data)
    return encode_dicom(pixels, VOILUTSequence=[table], **attributes)


@pytest.mark.parametrize("representation", ["OW", "US"])
@pytest.mark.parametrize(
    ("declared_bits", "max_entry"),
    [(16, 65535), (16, 32767), (16, 4095), (16, 3000), (12, 255), (8, 255), (8, 127), (8, 4095)],
)
def test_voi_lut_spans_full_range_at_any_bit_depth(
    dicom_decoder, declared_bits, max_entry, representation
):
    entries = np.linspace(0, max_entry, 4081).round().astype("<u2")
    content = encode_lut_dicom(entries, [4081, 0, declared_bits], RAMP_12_BIT, representation)
    np.testing.assert_allclose(dicom_decoder(content)[0].astype(int), RAMP, atol=1)


def test_voi_lut_supports_packed_bytes_and_negative_first_value(dicom_decoder):
    entries = (np.arange(4096) // 16).astype(np.uint8)
    content = encode_lut_dicom(
        entries, [4096, 2**16 - 1000, 8], RAMP_12_BIT.astype(np.int16) - 1000
    )
    np.testing.assert_array_equal(dicom_decoder(content)[0], RAMP)


@pytest.mark.parametrize("bit_count", [4, 6, 7])
def test_read_scans_expands_low_bit_depth_to_full_range(dicom_decoder, bit_count):
    content = encode_dicom(RAMP >> (8 - bit_count), BitsStored=bit_count, HighBit=bit_count - 1)
    np.testing.assert_allclose(
        dicom_decoder(content)[0].astype(int), RAMP, atol=2 ** (8 - bit_count)
    )


@pytest.mark.parametrize("syntax", [uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit])
@pytest.mark.parametrize("tag", ["RGB", "YBR_FULL_422"])
@pytest.mark.parametrize("subsampling", ["4:4:4", "4:2:2", "4:2:0"])
@pytest.mark.parametrize("marker", ["JFIF", "Adobe", "none"])
def test_jpeg_decoder_converts_ycbcr_exactly_once(dicom_decoder, syntax, tag, subsampling, marker):
    colour = np.full((16, 16, 3), (200, 40, 40), np.uint8)
    stream = encode_image(colour, "JPEG", quality=95, subsampling=subsampling)
    segments = {"JFIF": stream[2:20], "Adobe": b"\xff\xee\0\x0eAdobe\0d\0\0\0\0\1", "none": b""}
    dataset = dcmread(io.BytesIO(encode_dicom(colour, PhotometricInterpretation=tag)))
    dataset.file_meta.TransferSyntaxUID = syntax
    dataset.PixelData = encaps.encapsulate([stream[:2] + segments[marker] + stream[20:]])
    buffer = io.BytesIO()
    dataset.save_as(buffer)
    np.testing.assert_allclose(dicom_decoder(buffer.getvalue())[0].astype(int), colour, atol=3)


def test_jpeg_decoder_matches_version_1_on_pydicom_samples():
    directory = Path(get_testdata_file("SC_rgb_jpeg.dcm", download=False)).parent
    paths = [*directory.glob("SC_*jpeg*.dcm"), *directory.glob("SC_rgb_dcmtk*.dcm")]
    assert len(paths) > 10
    for path in paths:
        expected = read_scans(path, Decoding(version=1))[0].pixels
        np.testing.assert_array_equal(read_scans(path)[0].pixels, expected, err_msg=path.name)
