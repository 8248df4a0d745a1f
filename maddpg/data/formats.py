"""From a table's file to its header and its cells, whichever format it has."""

import csv
import gzip
import io
import re
import zipfile
from itertools import islice
from pathlib import Path
from typing import Any

from maddpg.core import memory
from maddpg.core.errors import MaddpgError, refuse_if, require

ROW = "row"
TITLE_LINES, LONGEST_HEADER = 100, 2**23  # above the header, and in bytes
MAX_BYTES, COPIES_HELD, CHUNK = 5 * 10**9, 4, 2**20
ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252", "latin_1"]
KNOWN = re.compile(r"(?:episode|step|time|agent|observation|action|reward)[^,;\t|]*.?", re.I)


def scan_table(file: Path) -> tuple[list[str], Any, str]:
    """The header, a lazy frame of the columns ROW, c0, c1, ..., and what separates the cells."""
    limit, suffix = min(MAX_BYTES, memory.available() // COPIES_HELD), file.suffix.lower()
    too_large = f"It holds over {limit / 1e9:.1f} GB, which is the limit here."
    if suffix == ".parquet":
        refuse_if(file.stat().st_size > MAX_BYTES, f"It is over {MAX_BYTES / 1e9:.0f} GB.")
        scan = require("polars", "tables").scan_parquet(file, glob=False)
        header = scan.collect_schema().names()
        renamed = scan.rename({name: f"c{place}" for place, name in enumerate(header)})
        return header, renamed.with_row_index(ROW, 1), ","
    if suffix == ".xlsx":
        with zipfile.ZipFile(file) as archive:
            refuse_if(sum(part.file_size for part in archive.infolist()) > limit, too_large)
        return _scan_text(_worksheet(file))
    with gzip.open(file) if suffix == ".gz" else file.open("rb") as source:
        data = b"".join(islice(iter(lambda: source.read(CHUNK), b""), limit // CHUNK + 1))
    refuse_if(len(data) > limit, too_large)
    decode = require("charset_normalizer", "tables").from_bytes
    return _scan_text(str(decode(data, threshold=100, cp_isolation=ENCODINGS).best()).encode())


def _worksheet(file: Path) -> bytes:
    """The one that holds steps, as comma-separated text."""
    book = require("openpyxl", "tables").load_workbook(
        io.BytesIO(file.read_bytes()), read_only=True, data_only=True
    )
    found = {}
    for sheet in book.worksheets:
        sheet.reset_dimensions()  # some programs store wrong ones
        top = sheet.iter_rows(max_row=TITLE_LINES, values_only=True)
        if any(len(KNOWN.findall(",".join(map(str, row)))) > 3 for row in top):
            csv.writer(text := io.StringIO()).writerows(sheet.values)
            found[sheet.title] = text.getvalue().encode()
    refuse_if(len(found) > 1, f"Its sheets {[*found]} all look like steps. Keep one of them.")
    return b"".join(found.values())


def _scan_text(data: bytes) -> tuple[list[str], Any, str]:
    pl = require("polars", "tables")
    top = data[:LONGEST_HEADER].splitlines(keepends=True)[:TITLE_LINES]
    lines = [line.decode(errors="replace") for line in top] or [""]
    known = [KNOWN.findall(line.replace('"', "")) for line in lines]
    above = max(range(len(lines)), key=lambda number: len(known[number]))
    refuse_if(
        len(known[above]) < 2,
        f"None of its first {TITLE_LINES} lines names the columns step, observation.0, action.0 "
        "and reward.",
    )
    separator = csv.Sniffer().sniff("".join(known[above]), ",;\t|").delimiter
    header = next(csv.reader([lines[above]], delimiter=separator, skipinitialspace=True))
    scan = pl.scan_csv(
        data,
        has_header=False,
        separator=separator,
        skip_lines=above + 1,
        # One more than the header, to see a row whose cells have slipped.
        schema={f"c{place}": pl.String for place in range(len(header) + 1)},
        missing_columns="insert",
        extra_columns="ignore",
        truncate_ragged_lines=True,
        raise_if_empty=False,
        eol_char="\r" if lines[above].endswith("\r") else "\n",
    ).with_row_index(ROW, above + 2)
    slipped = pl.col(f"c{len(header)}").str.strip_chars() != ""
    # A stray quote makes one cell of the rows up to the next.
    rows = rf"[\r\n]([^\r\n]*[{separator}]){{{len(header) - 1}}}"
    swallows = pl.any_horizontal(pl.exclude(ROW).str.contains(rows))
    for wrong, problem in (
        (slipped, f"has more cells than the header. Is there a '{separator}' in a cell?"),
        (swallows, "opens a quote that runs on over other rows."),
    ):
        for row in scan.filter(wrong).select(ROW).head(1).collect(engine="streaming")[ROW]:
            raise MaddpgError(f"Row {row} {problem}")
    return header, scan, separator
