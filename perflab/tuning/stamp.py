"""Marks an export, and tells an unedited one from any other file, which must never be overwritten."""

import hashlib
import re
from pathlib import Path

from perflab.core.errors import InputError

_STAMP = "# perflab replaces this file only while it is unedited. Checksum: "
# An export of version 0.1 has no stamp. It is known by the digest of all but these lines, which vary.
_VARYING_IN_0_1 = re.compile(
    r"^(OPERATION|MEASURED_ON) = .*\n|^def choose\(.*\n|^    return _choose\(.*\n"
    r"|^\ndef _copy_\d+\(\):\n(?:\n*    .*\n)+\n|^    ['\"].*\n",
    re.MULTILINE,
)
_DIGEST_OF_0_1 = "b1b0c2c0168a48b8a65e"


def stamped(text: str) -> str:
    return f"{text}{_STAMP}{_digest(text)}\n"


def check_replaceable(path: Path) -> None:
    if not path.exists():
        return
    if not path.is_file():
        raise InputError(f"{path} is not a file, so the export cannot be written there")
    text = path.read_text("utf-8", errors="replace")
    is_unedited = (
        text == stamped(text.rpartition(_STAMP)[0]) or _digest(_VARYING_IN_0_1.sub("", text)) == _DIGEST_OF_0_1
    )
    if text and not is_unedited:
        raise InputError(
            f"{path} is not an export of perflab's, or has been edited since, so it was left as it is. "
            "Export to another path, or delete it first"
        )


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:20]
