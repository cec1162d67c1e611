"""Read the matrices of one struct in a MATLAB file. Text is returned as character codes.

Versions before 7.3 are parsed here, following MathWorks' "MAT-File Format". `scipy.io.loadmat`
allocates any size that a header declares, and a corrupt file can crash it.
"""

import struct
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from bubblenet.data.imaging.images import (
    DECOMPRESSED_LIMIT_MESSAGE,
    MAX_BYTES,
    UnreadableImageError,
    check_image_size,
    read_file_bytes,
)

MATRIX_TYPE = 14
COMPRESSED_TYPE = 15
DTYPE_BY_ELEMENT_TYPE = {
    1: "i1",
    2: "u1",
    3: "i2",
    4: "u2",
    5: "i4",
    6: "u4",
    7: "f4",
    9: "f8",
    12: "i8",
    13: "u8",
    16: "u1",  # UTF-8
    17: "u2",  # UTF-16
    18: "u4",  # UTF-32
}
# The last four bytes of the 128-byte header give the version and the byte order.
HDF5_VERSIONS = (b"\0\2IM", b"\2\0MI")
VERSION_5_BYTE_ORDERS = {b"\0\1IM": "<", b"\1\0MI": ">"}


def read_struct(
    path: Path, struct_name: str, field_names: Sequence[str]
) -> dict[str, NDArray] | None:
    """Return those of `field_names` that the struct has, or None if there is no such struct."""
    version = read_file_bytes(path, 128)[124:]
    if version in HDF5_VERSIONS:
        return _read_hdf5_struct(path, struct_name, field_names)
    return _read_version_5_struct(path, struct_name, field_names, VERSION_5_BYTE_ORDERS[version])


def _read_hdf5_struct(
    path: Path, struct_name: str, field_names: Sequence[str]
) -> dict[str, NDArray] | None:
    import h5py

    matrices = {}
    with h5py.File(path, locking=False) as file:  # Network file systems often do not support locks.
        if struct_name not in file:
            return None
        group = file[struct_name]
        for name in field_names:
            if name not in group:
                continue
            dataset = group[name]
            width, height = dataset.shape
            check_image_size(height, width, bytes_per_pixel=dataset.dtype.itemsize)
            if dataset.dtype.kind not in "iufb" or dataset.external or dataset.is_virtual:
                raise UnreadableImageError(
                    f"the field {name} is not a numeric matrix stored in this file"
                )
            matrices[name] = dataset[()].T  # MATLAB uses column-major order.
    return matrices


def _read_version_5_struct(
    path: Path, struct_name: str, field_names: Sequence[str], byte_order: str
) -> dict[str, NDArray] | None:
    content = memoryview(read_file_bytes(path))[128:]
    for element_type, body in _iterate_elements(content, byte_order):
        if element_type == COMPRESSED_TYPE:
            decompressed = _decompress_element(body, byte_order)
            element_type, body = next(_iterate_elements(decompressed, byte_order))
        subelements = (data for _, data in _iterate_elements(body, byte_order))
        next(subelements)  # The array flags.
        next(subelements)  # The dimensions.
        variable_name = next(subelements)
        if element_type == MATRIX_TYPE and variable_name == struct_name.encode():
            (name_length,) = struct.unpack(f"{byte_order}i", next(subelements))
            stored_names = np.frombuffer(next(subelements), f"S{name_length}").astype(str).tolist()
            return {
                name: _parse_matrix(data, byte_order)
                for name, data in zip(stored_names, subelements, strict=True)
                if name in field_names
            }
    return None


def _iterate_elements(data: memoryview, byte_order: str) -> Iterator[tuple[int, memoryview]]:
    """Yield the type and the body of each data element."""
    while data:
        element_type, size = struct.unpack_from(f"{byte_order}II", data)
        if element_type >> 16:  # The small format packs up to four bytes into the tag.
            yield element_type & 0xFFFF, data[4 : 4 + (element_type >> 16)]
            data = data[8:]
            continue
        if size > len(data) - 8:
            raise UnreadableImageError("a corrupt or truncated MATLAB file")
        yield element_type, data[8 : 8 + size]
        padding = 0 if element_type == COMPRESSED_TYPE else -size % 8
        data = data[8 + size + padding :]


def _decompress_element(compressed: memoryview, byte_order: str) -> memoryview:
    _, size = struct.unpack(f"{byte_order}II", zlib.decompressobj().decompress(compressed, 8))
    if size > MAX_BYTES:
        raise UnreadableImageError(DECOMPRESSED_LIMIT_MESSAGE)
    return memoryview(zlib.decompressobj().decompress(compressed, size + 16))


def _parse_matrix(body: memoryview, byte_order: str) -> NDArray:
    _flags, (_, dimensions), _name, (element_type, values) = _iterate_elements(body, byte_order)
    height, width = struct.unpack(f"{byte_order}ii", dimensions)
    if values:
        check_image_size(height, width)
    dtype = byte_order + DTYPE_BY_ELEMENT_TYPE[element_type]
    return np.frombuffer(values, dtype).reshape((height, width), order="F")
