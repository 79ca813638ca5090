"""Text in the encodings in which people save it."""

from __future__ import annotations

_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]


def decode_text(data: bytes) -> str | None:
    """None for binary data or an unknown encoding."""
    if data.isascii():  # as all that XLA writes is
        return None if b"\0" in data else data.decode()
    from charset_normalizer import from_bytes

    # With a sample of one character, the first encoding that fits is taken, and not the most plausible one.
    text = str(from_bytes(data, 1, 1, threshold=99, cp_isolation=_ENCODINGS, preemptive_behaviour=False).best() or "")
    return None if "\0" in text or (data and not text) else text
