"""Reads a DICOM file with pydicom, as a viewer shows it: rescaled, and through its first lookup table or window."""

import re
from contextlib import suppress
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from .samples import Samples, UnreadableImage, require_size, white_of

if TYPE_CHECKING:
    from pydicom import Dataset

DICOM_MARK, DICOM_MARK_AT = b"DICM", 128

_FIRST_GROUPS = (b"\x02\0", b"\x08\0")  # of a file without the preamble: its own header's, or the picture's
_NO_ID = re.compile(r"(?i)[\W_0x]*|anon(ymous|ymi[sz]ed)?|de-?identified|unknown|none|removed|redacted|patient|n/?a")
_READ_AT_ONCE = 2**24  # Larger pixels wait until the header has passed the limits.
_BEYOND_ANY_WINDOW = np.array([-(2**30), 2**30])


def is_dicom(start: bytes, path: Path) -> bool:
    """Old archives leave out the preamble and the mark. Two bytes alone prove little, so the name must agree then."""
    return start[DICOM_MARK_AT:] == DICOM_MARK or (start.startswith(_FIRST_GROUPS) and path.suffix.lower() == ".dcm")


def patient_of(path: Path) -> str:
    """The header's patient or, where anonymising has left none, its study. Nothing for another kind of file."""
    if not path.is_file():  # Opening a pipe would wait for ever.
        return ""
    with suppress(Exception), path.open("rb") as file:  # `read_dicom` will name a damaged file, or a missing pydicom.
        if is_dicom(file.read(DICOM_MARK_AT + len(DICOM_MARK)), path):
            import pydicom

            file.seek(0)
            tags = ("PatientID", "StudyInstanceUID")
            header = pydicom.dcmread(file, stop_before_pixels=True, force=True, specific_tags=list(tags))
            return next((name for tag in tags if not _NO_ID.fullmatch(name := str(header.get(tag) or "").strip())), "")
    return ""


def read_dicom(file: IO[bytes]) -> Samples:
    try:
        import pydicom
        from pydicom.pixels import processing

        from .dicom_codecs import stored_values
    except ImportError:
        raise UnreadableImage('is a DICOM file; in a clone of fdg, run: pip install ".[dicom]"') from None
    dataset = pydicom.dcmread(file, force=True, defer_size=_READ_AT_ONCE)
    if "Rows" not in dataset:
        raise UnreadableImage("is a DICOM file without a picture, or one that is cut short")
    require_size(dataset.Columns, dataset.Rows)
    if (frames := int(dataset.get("NumberOfFrames") or 1)) > 1:
        raise UnreadableImage(f"has {frames:,} frames; save each frame as a file of its own")
    if "TransferSyntaxUID" not in dataset.file_meta:  # The standard's default.
        dataset.file_meta.TransferSyntaxUID = pydicom.uid.ImplicitVRLittleEndian
    try:
        values = stored_values(dataset)
    except RuntimeError as error:
        raise UnreadableImage(f"is a DICOM file that cannot be decoded: {' '.join(str(error).split())}") from None
    if dataset.PhotometricInterpretation == "PALETTE COLOR":
        values = processing.apply_color_lut(values, dataset)[..., :3]
        return Samples(values, np.iinfo(values.dtype).max)
    # A radiograph may say the same thing in both ways, and is then inverted once.
    is_inverted = dataset.PhotometricInterpretation == "MONOCHROME1" or dataset.get("PresentationLUTShape") == "INVERSE"
    if values.ndim == 2:
        # A radiograph has millions of pixels and a few thousand values, so each value's level is worked out once.
        has_few = values.dtype.kind in "iu" and values.itemsize <= 2
        distinct = np.arange(int(values.min()), int(values.max()) + 1).astype(values.dtype) if has_few else values
        if (levels := _grey_levels(distinct, dataset)) is not None:
            if np.isnan(levels).any():
                raise UnreadableImage("has values that are no numbers, so its brightness is unknown")
            shown = np.rint(255 * levels.clip(0, 1)).astype(np.uint8)
            shown = shown.take(values.astype(np.intp) - int(distinct[0])) if has_few else shown
            return Samples(shown[..., None], 255, is_inverted=is_inverted)
    if values.min() < 0:
        raise UnreadableImage("has negative values and no window, so its brightness is unknown; give it a window")
    white = white_of(dataset.get("BitsStored", 0), values.dtype.kind)
    return Samples(np.atleast_3d(values), white, is_inverted=is_inverted)


def _grey_levels(values: NDArray[Any], dataset: "Dataset") -> NDArray[Any] | None:
    """From 0 to 1, where the file has a lookup table or a window to say how bright its values are."""
    from pydicom.pixels import processing

    is_little_endian, levels = dataset.file_meta.TransferSyntaxUID.is_little_endian, None
    if dataset.get("ModalityLUTSequence"):
        values, white = _look_up(values, dataset.ModalityLUTSequence[0], is_little_endian)
        levels = values / white
    else:
        values = processing.apply_modality_lut(values, dataset)
    if dataset.get("VOILUTSequence"):
        shown, white = _look_up(values, dataset.VOILUTSequence[0], is_little_endian)
        levels = shown / white
    elif dataset.get("WindowWidth"):
        shown, ends = (processing.apply_windowing(given, dataset) for given in (values, _BEYOND_ANY_WINDOW))
        levels = (shown - ends[0]) / (ends[1] - ends[0])
    return levels


def _look_up(values: NDArray[Any], table: "Dataset", is_little_endian: bool) -> tuple[NDArray[Any], int]:
    """The table's entries for the values, and its white. pydicom's own index wraps around for large values."""
    count, first, bits = table.LUTDescriptor
    entries, count = table.LUTData, count or 2**16
    if isinstance(entries, bytes):
        entries = np.frombuffer(entries, "u1" if len(entries) < 2 * count else "<u2" if is_little_endian else ">u2")
    entries = np.atleast_1d(entries)[:count]
    used = int(entries.max()).bit_length()
    white = 2 ** max(used, 12 if bits == 16 and used <= 12 else bits) - 1  # Files often declare 16 bits, and use 12.
    return entries.take(np.rint(values).astype(np.int64) - first, mode="clip"), white
