"""Text files as editors save them."""

import codecs


def decode_text(data: bytes, errors: str = "strict") -> str:
    """UTF-8 or UTF-16, with or without a byte order mark. Lines end in \\n."""
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    elif 0 in data and not _has_stray_zero(data):  # the zero halves of spaces and Latin letters show the order
        encoding = "utf-16-be" if data[::2].count(0) > data[1::2].count(0) else "utf-16-le"
    else:
        encoding = "utf-8-sig"
    return data.decode(encoding, errors).replace("\r\n", "\n").replace("\r", "\n")


def _has_stray_zero(data: bytes) -> bool:
    """In UTF-16, Latin is half zeros, Greek to Arabic half bytes up to 8, and the rest all but never valid UTF-8."""
    return 8 * sum(map(data.count, range(9))) < len(data) and data.decode(errors="ignore").encode() == data
