"""Files that are written whole or not at all, and read without running anything."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from maddpg.core.errors import MaddpgError


@contextmanager
def replacing(file: Path) -> Iterator[Path]:
    """Yields a path to write. `file` is replaced only once that is whole and on disk."""
    partial = file.with_name(f".{file.stem}.partial{file.suffix}")
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield partial
            with partial.open("r+b") as written:
                os.fsync(written.fileno())
            partial.replace(file)
        finally:
            partial.unlink(missing_ok=True)
    except (OSError, SafetensorError) as error:
        raise MaddpgError(f"Could not write {file}: {error}. Earlier saves are intact.") from error


def write_text(file: Path, text: str) -> None:
    with replacing(file) as partial:
        partial.write_text(text, encoding="utf-8")


def write_json(file: Path, data: Any) -> None:
    write_text(file, json.dumps(data, indent=2, allow_nan=False) + "\n")


@contextmanager
def reading(file: Path) -> Iterator[None]:
    """Blame `file` for whatever goes wrong while it is read and interpreted."""
    if not file.is_file():
        raise MaddpgError(f"{file} is missing.")
    try:
        yield
    except (OSError, ValueError, LookupError, TypeError, AttributeError, SafetensorError) as error:
        problem = (
            f"{error} is missing" if isinstance(error, KeyError) else str(error).split("\n")[0]
        )
        raise MaddpgError(f"{file} is cut off or damaged: {problem}.") from error


def refuse_if_several_runs(path: Path) -> None:
    """For a path that is not a run, but may be a multirun's folder or a list without brackets."""
    if inside := sorted(path.glob("[!.]*/summary.json")):
        raise MaddpgError(f"{path} holds several runs. Name one, such as {inside[0].parent}")
    if "," in str(path) and not path.exists():
        raise MaddpgError(f'{path} is missing. A list needs brackets, as in "runs=[a,b]".')


def read_versioned(file: Path, newest: int) -> dict[str, Any]:
    """A JSON object with a `format_version` that this release understands."""
    with reading(file):
        data = json.loads(file.read_bytes())
        if data["format_version"] > newest:
            raise MaddpgError(
                f"{file} has format version {data['format_version']}, and this release reads up "
                f"to {newest}. Upgrade maddpg."
            )
    return data
