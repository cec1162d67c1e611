"""A pydicom plugin for the JPEG family, through imagecodecs.

pydicom has two plugins for lossless JPEG. One is licensed under the GPL, and the other (GDCM) can
abort the process on a corrupt file.
"""

import imagecodecs
import numpy as np
from pydicom import uid
from pydicom.pixels import get_decoder
from pydicom.pixels.decoders.base import DecodeRunner

PLUGIN_NAME = "bubblenet"
CODECS = {
    **dict.fromkeys([uid.JPEGExtended12Bit, uid.JPEGLossless, uid.JPEGLosslessSV1], "jpeg8"),
    **dict.fromkeys(uid.JPEGLSTransferSyntaxes, "jpegls"),
    **dict.fromkeys(
        [uid.JPEG2000Lossless, uid.JPEG2000, uid.HTJ2KLossless, uid.HTJ2KLosslessRPCL, uid.HTJ2K],
        "jpeg2k",
    ),
}
DECODER_DEPENDENCIES = dict.fromkeys(CODECS, ("imagecodecs",))


def register_plugin() -> None:
    """Add this module to pydicom's decoder for each transfer syntax in `CODECS`."""
    for syntax in CODECS:
        get_decoder(syntax).add_plugin(PLUGIN_NAME, (__name__, "decode_frame"))


def is_available(syntax: str) -> bool:
    """Return whether the plugin decodes `syntax`. pydicom requires this function."""
    return syntax in CODECS


def decode_frame(frame: bytes, runner: DecodeRunner) -> bytes:
    """Decode one compressed frame, and record its sample layout in `runner`."""
    codec = CODECS[runner.transfer_syntax]
    sample_count = runner.samples_per_pixel
    # The DICOM header sizes the buffer, so a frame that declares a larger size cannot allocate it.
    buffer = bytearray(runner.rows * runner.columns * sample_count * runner.bits_allocated // 8)
    options = {}
    if codec == "jpeg8" and sample_count > 1:
        # pydicom converts the colour space, so disable the JPEG decoder's conversion.
        options = {"colorspace": "RGB", "outcolorspace": "RGB"}
    pixels = getattr(imagecodecs, f"{codec}_decode")(frame, out=buffer, **options)
    if sample_count > 1:
        runner.set_option("planar_configuration", int(pixels.shape[-1] != sample_count))
    if runner.photometric_interpretation in ("YBR_ICT", "YBR_RCT"):
        runner.set_option("photometric_interpretation", "RGB")
    return np.asarray(pixels).astype(runner.pixel_dtype).tobytes()
