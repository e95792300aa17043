"""The fixed struct that begins a NIfTI-1, NIfTI-2 or Analyze file. Importing nibabel takes longer than a scan."""

from typing import Any

import numpy as np

_FIELDS = {  # The type and offset in NIfTI-1, then in NIfTI-2. No free text is among them.
    "sizeof_hdr": (("i4", 0), ("i4", 0)),
    "dim_info": (("u1", 39), ("u1", 524)),
    "dim": (("8i2", 40), ("8i8", 16)),
    "datatype": (("i2", 70), ("i2", 12)),
    "bitpix": (("i2", 72), ("i2", 14)),
    "pixdim": (("8f4", 76), ("8f8", 104)),
    "vox_offset": (("f4", 108), ("i8", 168)),
    "scl_slope": (("f4", 112), ("f8", 176)),
    "scl_inter": (("f4", 116), ("f8", 184)),
    "xyzt_units": (("u1", 123), ("i4", 500)),
    "toffset": (("f4", 136), ("f8", 216)),
    "qform_code": (("i2", 252), ("i4", 344)),
    "sform_code": (("i2", 254), ("i4", 348)),
    "quatern": (("3f4", 256), ("3f8", 352)),
    "qoffset": (("3f4", 268), ("3f8", 376)),
    "srow": (("(3,4)f4", 280), ("(3,4)f8", 400)),
    "magic": (("S4", 344), ("S8", 4)),
}
_MAGIC = {348: b"n+1", 540: b"n+2\0\r\n\x1a\n"}
_STRUCTS = {
    size: np.dtype(
        {
            "names": list(_FIELDS),
            "formats": [places[version][0] for places in _FIELDS.values()],
            "offsets": [places[version][1] for places in _FIELDS.values()],
            "itemsize": size,
        }
    )
    for version, size in enumerate(_MAGIC)
}
_NOT_IN_ANALYZE = ("dim_info", "xyzt_units", "toffset", "qform_code", "sform_code", "quatern", "qoffset", "srow")
_TYPES = {2: "u1", 4: "i2", 8: "i4", 16: "f4", 64: "f8", 256: "i1", 512: "u2", 768: "u4", 1024: "i8", 1280: "u8"}
_COLOURS = {128: 3, 2304: 4}
_MILLIMETRES, _SECONDS, _SCANNER = 2, 8, 1
LONGEST = max(_MAGIC)


class Header:
    """A header's geometry and storage.

    Args:
        block: The start of the file.
        detached: Whether the voxels are in a file of their own, as Analyze's always are.

    Attributes:
        size: Along each of the file's axes, x first.
        dtype: Of one number, in the file's byte order.
        colours: The numbers in a voxel: 1, or 3 and 4 for RGB and RGBA.
        offset: Where the voxels start.
    """

    def __init__(self, block: bytes, *, detached: bool = False) -> None:
        lengths: dict[int, Any] = {int.from_bytes(block[:4], "little"): "<", int.from_bytes(block[:4], "big"): ">"}
        length = next((length for length in _MAGIC if length in lengths), None)
        if length is None or len(block) < length:
            raise ValueError("no NIfTI header")
        self.fields: Any = np.frombuffer(block, _STRUCTS[length].newbyteorder(lengths[length]), 1).copy()[0]
        if self.fields["magic"][:2] not in (b"n+", b"ni"):
            if not detached:
                raise ValueError("no NIfTI header")
            for name in _NOT_IN_ANALYZE:
                self.fields[name] = 0
        axes, *size = self.fields["dim"].tolist()
        self.size = tuple(size[:axes])
        if not 2 <= axes <= 7 or set(self.size[5:]) - {1}:
            raise ValueError(f"it has {axes} axes, and 2 to 5 are read")
        code = int(self.fields["datatype"])
        if code not in _TYPES | _COLOURS:
            raise ValueError(f"its datatype is {code}, which is neither real numbers nor colours")
        self.dtype, self.colours = np.dtype(lengths[length] + _TYPES.get(code, "u1")), _COLOURS.get(code, 1)
        self.offset = max(int(self.fields["vox_offset"]), 0 if detached else length + 4)

    @classmethod
    def of(cls, size: tuple[int, ...], affine: np.ndarray) -> Header:
        """A header that holds nothing but a geometry: `affine` is from (x, y, z) to the scanner's RAS millimetres."""
        length = min(_MAGIC) if max(size) < 2**15 else LONGEST
        block = bytearray(length)
        steps, handedness = np.linalg.norm(affine[:3, :3], axis=0), np.sign(np.linalg.det(affine[:3, :3]))
        values = {
            "sizeof_hdr": length,
            "magic": _MAGIC[length],
            "dim": (len(size), *size, *[1] * (7 - len(size))),
            "datatype": min(_TYPES),
            "pixdim": (handedness, *steps, 1, 1, 1, 1),
            "xyzt_units": _MILLIMETRES,
            "qform_code": _SCANNER,
            "quatern": _quaternion(affine[:3, :3] / steps * [1, 1, handedness]),
            "qoffset": affine[:3, 3],
            "sform_code": _SCANNER,
            "srow": affine[:3],
        }
        for name, value in values.items():
            np.frombuffer(block, _STRUCTS[length])[name] = value
        return cls(bytes(block))

    def set_times(self, first: float, step: float) -> None:
        """Those of the frames, in seconds."""
        self.fields["toffset"], self.fields["pixdim"][4] = first, step
        self.fields["xyzt_units"] |= _SECONDS

    def qform(self) -> np.ndarray | None:
        """The qform's unit axes and origin as (3, 4), if it is set."""
        if self.fields["qform_code"] <= 0:
            return None
        b, c, d = vector = self.fields["quatern"].astype(float)
        rest = 1 - vector @ vector
        a = np.sqrt(rest) if rest > 3 * np.finfo(self.fields["quatern"].dtype).eps else 0.0
        cross = np.array([[0, -d, c], [d, 0, -b], [-c, b, 0]])
        rotation = np.eye(3) + 2 * (a * cross + cross @ cross) / (a * a + vector @ vector)
        handedness = [1, 1, -1 if self.fields["pixdim"][0] < 0 else 1]
        return np.column_stack([rotation * handedness, self.fields["qoffset"]])

    def sform(self) -> np.ndarray | None:
        """The sform's steps and origin as (3, 4), if it is set."""
        return self.fields["srow"].astype(float) if self.fields["sform_code"] > 0 else None

    def for_mask(self, mask: np.ndarray) -> bytes:
        """All that comes before the voxels of a mask (frame, z, y, x) with this geometry."""
        length = int(self.fields["sizeof_hdr"])
        block = bytearray(length + 4)
        fields = np.frombuffer(block, _STRUCTS[length], 1)
        for name in _FIELDS:
            fields[name] = self.fields[name]
        size = self.size if self.size[3:] == (len(mask),) else self.size[: 4 if len(mask) > 1 else 3]
        fields["dim"] = (len(size), *size, *[1] * (7 - len(size)))
        fields["datatype"] = next(code for code, kind in _TYPES.items() if mask.dtype == kind)
        fields["bitpix"], fields["scl_slope"], fields["scl_inter"] = 8 * mask.itemsize, 1, 0
        fields["vox_offset"], fields["magic"] = len(block), _MAGIC[length]
        return bytes(block)


def _quaternion(rotation: np.ndarray) -> np.ndarray:
    """The vector part of the nearest rotation's unit quaternion q. `products` is 4 q qᵀ - 1, if it is one exactly."""
    products, trace = np.empty((4, 4)), rotation.trace()
    products[0] = products[:, 0] = trace, *(rotation - rotation.T)[[2, 0, 1], [1, 2, 0]]
    products[1:, 1:] = rotation + rotation.T - trace * np.eye(3)
    quaternion = np.linalg.eigh(products)[1][:, -1]
    return quaternion[1:] * np.copysign(1, quaternion[0])
