"""Files that are written whole or not at all, and read without running anything."""

import hashlib
import json
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from maddpg.core.errors import MaddpgError
from maddpg.core.text import printable

INDEX_BYTES = 2**26  # read at most, of a file that says what an output holds


def expanded(path: str | os.PathLike[str]) -> Path:
    """As in a shell, a `~name` that is no user's stays as it is."""
    return Path(os.path.expanduser(path))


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


@dataclass(frozen=True)
class Output:
    """The files that a command writes together, into a folder that may hold the user's too.

    A hidden receipt lists their hashes, and only a file that still matches is ever deleted. Output
    with no receipt is known by its `index`. It may have been edited, so it is only moved aside.
    """

    command: str
    names: str  # a pattern that all its files match
    index: str
    mark: str  # what the index holds if the file {name} belongs to it

    def write(self, folder: Path, contents: Mapping[str, bytes]) -> None:
        """Replace the earlier output. If anything fails, that stays as it was."""
        hashes = {name: hashlib.sha256(data).hexdigest() for name, data in contents.items()}
        receipt = {self._receipt: json.dumps(hashes, indent=2).encode()}
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(".partial", ".", folder) as stage, ExitStack() as undo:
                for name, data in {**receipt, **contents}.items():
                    with Path(stage, name).open("wb") as file:
                        file.write(data)
                        file.flush()
                        os.fsync(file.fileno())
                earlier, is_proven = self.earlier(folder, contents)
                aside = Path(tempfile.mkdtemp("", ".earlier-", folder))
                undo.callback(aside.rmdir)
                # The old all leave before the new come, so even a kill cannot mix two runs.
                moves = [(file, aside / file.name) for file in earlier]
                moves += [(Path(stage, name), folder / name) for name in (*receipt, *contents)]
                for source, target in moves:
                    source.rename(target)
                    undo.callback(target.rename, source)
                undo.pop_all()
        except OSError as error:
            problem = f"Cannot write the {self.command} to '{folder}': {error.strerror}."
            raise MaddpgError(printable(f"{problem} What was there is intact.")) from error
        if is_proven:
            shutil.rmtree(aside)
        else:
            print(printable(f"Moved the earlier {self.command} to {aside}"), file=sys.stderr)

    def earlier(self, folder: Path, names: Collection[str]) -> tuple[list[Path], bool]:
        """The files that must go, and whether a receipt covers them. Refuses if others hold one
        of `names`. Files come from the folder's listing, so no receipt can lead outside it."""
        found = [f for f in folder.glob("*") if re.fullmatch(self.names, f.name) and _is_plain(f)]
        if is_proven := _is_plain(receipt := folder / self._receipt):
            hashes: dict[str, str] = {}
            with suppress(ValueError, TypeError, RecursionError):
                hashes = dict(json.loads(_opening(receipt)))
            own = [f for f in found if f.name in hashes and hashes[f.name] == _hash(f)] + [receipt]
        else:
            text = _opening(index) if (index := folder / self.index) in found else ""
            own = [file for file in found if self.mark.format(name=file.name) in text]
            own = list({*own, index}) if own else []
        leaving = {file.lstat().st_ino for file in own}  # not by name: a disk may ignore case
        for file in (folder / name for name in (*names, self._receipt)):
            if os.path.lexists(file) and file.lstat().st_ino not in leaving:
                raise MaddpgError(
                    f"{printable(str(file))} is in the way: {self.command} did not write it, or it "
                    "was changed since. Move it, or choose another folder with out=."
                )
        return own, is_proven or not own

    @property
    def _receipt(self) -> str:
        return f".maddpg-{self.command}"


def _is_plain(file: Path) -> bool:
    return file.is_file() and not file.is_symlink()


def _opening(file: Path) -> str:
    with file.open(encoding="utf-8", errors="replace") as text:
        return text.read(INDEX_BYTES)


def _hash(file: Path) -> str:
    with file.open("rb") as data:
        return hashlib.file_digest(data, "sha256").hexdigest()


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
