"""Decodes text files as editors save them."""

import json


def decode_text(data: bytes, errors: str = "strict") -> str:
    """The text of a file in UTF-8, UTF-16 or UTF-32, with \\n for every line ending.

    The encoding is found as for JSON files: by the byte order mark, or else by the zeros of an ASCII first character.
    Statistical detectors are avoided, because they take some short UTF-8 prompts for other encodings.
    """
    return data.decode(json.detect_encoding(data), errors).replace("\r\n", "\n").replace("\r", "\n")
