"""Label files as text, and their content checked against the shape that a format expects."""

import mmap
from os import PathLike
from pathlib import Path
from typing import Any

import msgspec

from sunet.utils.problems import refusal


def validate[Content](
    content: Any, schema: type[Content], file: str | PathLike, fix: str
) -> Content:
    """Parsed JSON or YAML as `schema` has it, without other keys. Numbers may be given as text."""
    try:
        return msgspec.convert(content, schema, strict=False)
    except msgspec.ValidationError as error:
        raise refusal(file, f"a field is missing or wrong ({error})", fix) from None


def read_lines(path: Path) -> list[tuple[int, str]]:
    """Each line that is neither blank nor a comment, stripped, after its number."""
    try:
        lines = map(str.strip, path.read_text("utf-8-sig").splitlines())
    except UnicodeDecodeError:
        raise refusal(path, "not UTF-8 text", "Save it as UTF-8") from None
    except OSError as error:
        raise refusal(path, f"cannot be read ({error.strerror})") from None
    return [(number, line) for number, line in enumerate(lines, 1) if line and line[0] != "#"]


def mentions(path: Path, text: str) -> bool:
    """Whether a UTF-8 or UTF-16 file holds `text`. It tells formats apart without parsing."""
    if not path.is_file() or not path.stat().st_size:
        return False
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        is_wide = b"\0" in content[:4]
        return content.find(text.encode("utf-16-le")[:-1] if is_wide else text.encode()) >= 0


def files_in(folder: Path, *suffixes: str) -> list[Path]:
    """The files directly in a folder that have one of the suffixes, but for hidden ones."""
    entries = folder.iterdir() if folder.is_dir() else ()
    return sorted(e for e in entries if e.suffix.lower() in suffixes and e.name[0] != ".")
