"""The cells of a .csv or .parquet table as people save it, and errors that point at one."""

import csv
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from maddpg.core import memory
from maddpg.core.errors import MaddpgError, refuse_if, require, suggest
from maddpg.core.text import printable
from maddpg.data.columns import AGENT, EPISODE, MAX_ROWS, STEP

KEYS = (EPISODE, STEP, AGENT)
TITLE_LINES, LONGEST_LINE = 100, 2**22  # above the header, and in characters
MAX_BYTES = 5 * 10**9
BYTES_A_CELL = 24  # while it is sorted, checked and laid out
WORDS = {"true": 1.0, "false": 0.0, "yes": 1.0, "no": 0.0, "na": np.nan}
GROUPED = r"^[-+\u2212]?[1-9]\d{0,2}([.,]\d{3})+$"  # as with marks between thousands
ROW = "row"


def plain(name: str) -> str:
    """The same for names that differ only in how they were typed or saved."""
    text = printable(unicodedata.normalize("NFKC", name)).strip().strip('"').removeprefix("'")
    return text.casefold().replace(" ", "_")


class Sheet:
    """Its rows come in order of episode and step, without the empty ones."""

    def __init__(self, file: Path) -> None:
        self.file, self._pl = file.absolute(), require("polars", "tables")
        refuse_if(not file.is_file(), f"There is no file {self.file}.")
        refuse_if(
            (size := file.stat().st_size) > MAX_BYTES,
            f"It has {size / 1e9:,.1f} GB, and the limit is {MAX_BYTES / 1e9:.0f} GB.",
        )
        self._separator = ","
        with self._reading():
            self._header, self._scan = self._parquet() if is_parquet(file) else self._csv()
            self._types = self._scan.collect_schema()
        self._places: dict[str, list[int]] = {}
        for place, name in enumerate(self._header):
            self._places.setdefault(plain(name), []).append(place)

    def __contains__(self, name: str) -> bool:
        return bool(self._find(name))

    def load(self, names: Iterable[str]) -> None:
        """Read the keys, and these columns of numbers."""
        pl, names = self._pl, list(dict.fromkeys(names))
        cells = {name: self._cells(name) for name in (*KEYS, *names)}
        with self._reading():
            count = self._scan.select(pl.len()).collect().item()
            refuse_if(count > MAX_ROWS, f"It has {count:,} rows, and the limit is {MAX_ROWS:,}.")
            refuse_if(
                (size := BYTES_A_CELL * count * len(cells)) > memory.available(),
                f"Its {count:,} rows need {size / 1e9:,.1f} GB, which is more than is free.",
            )
            commas = self._has_decimal_commas(names)
            numbers = {n: self._number(n, commas).cast(pl.Float32) for n in names}
            labels = {name: cells[name].replace("", None) for name in (EPISODE, AGENT)}
            frame = self._scan.select(ROW, **labels, **numbers, step=self._number(STEP, commas))
            frame = frame.filter(pl.any_horizontal(pl.exclude(ROW).is_not_null()))
            frame = frame.collect(engine="streaming")
        refuse_if(frame.is_empty(), "It has no rows below its header.")
        numbered = frame[EPISODE].cast(pl.Float64, strict=False)
        exact = not numbered.has_nulls() and ((numbered % 1 == 0) & (numbered.abs() < 2**53)).all()
        order = (numbered if exact else frame[EPISODE]).rank("dense").cast(pl.Float64)
        self._frame = frame.with_columns(order).sort(EPISODE, STEP, ROW)

    def numbers(self, names: Sequence[str], rows: Any = slice(None)) -> np.ndarray:
        """(rows, names), with NaN for an empty cell."""
        values = self._frame[rows].select(names).to_numpy(writable=True)
        self.refuse(np.isinf(values), names, "is not a finite number", rows)
        return values

    def filled(self, names: Sequence[str], rows: Any = slice(None)) -> np.ndarray:
        self.refuse(np.isnan(values := self.numbers(names, rows)), names, "needs a number", rows)
        return values

    def flags(self, name: str) -> np.ndarray:
        """An empty cell is false, and so is a column that was not loaded."""
        if name not in self._frame:
            return np.zeros(len(self._frame), bool)
        values = np.nan_to_num(self.numbers([name])[:, 0])
        self.refuse((values != 0) & (values != 1), [name], "is neither true nor false")
        return values == 1

    def agents(self, known: Sequence[str]) -> np.ndarray:
        """For each row, the place of its agent among the `known`."""
        places = {}
        for label in self._frame[AGENT].drop_nulls().unique():
            alike = [i for i, name in enumerate(known) if plain(name) == plain(label)]
            exact = [i for i in alike if known[i] == label.removeprefix("'")] or alike
            places[label] = exact[0] if len(exact) == 1 else -1
        found = self._frame[AGENT].replace_strict(places, default=-1, return_dtype=self._pl.Int32)
        self.refuse(found.to_numpy() < 0, [AGENT], f"is not an agent. {suggest('', known)[:-1]}")
        return found.to_numpy()

    def refuse(
        self, wrong: np.ndarray, names: Sequence[str], problem: str, rows: Any = slice(None)
    ) -> None:
        """If any of (rows, names) is `wrong`, name the one that comes first in the file."""
        if not wrong.any():
            return
        at, columns = np.nonzero(wrong.reshape(len(wrong), -1))
        numbers = self._frame[ROW].to_numpy()[rows][at]
        row, name = numbers.min(), names[columns[numbers.argmin()]]
        cell = self._scan.filter(self._pl.col(ROW) == row).select(self._cells(name)).collect()
        shown = f"'{cell.item():.40}'" if cell.item() else "the empty cell"
        raise MaddpgError(printable(f"Row {row}, column {name}: {shown} {problem}."))

    def _csv(self) -> tuple[list[str], Any]:
        with self.file.open(encoding="utf-8-sig", errors="replace", newline="") as text:
            lines = list(islice(iter(lambda: text.readline(LONGEST_LINE), ""), TITLE_LINES))
        # The header is the line that names the most keys, and shows what separates them.
        splits = [
            (number, mark, next(csv.reader([line], delimiter=mark, skipinitialspace=True), []))
            for number, line in enumerate(lines)
            if re.search("|".join(KEYS), line, re.IGNORECASE)
            for mark in ",;\t|"
            if mark in line
        ]
        refuse_if(
            not splits,
            f"None of its first {TITLE_LINES} lines names the columns {', '.join(KEYS)}. "
            "It must have that header, and be saved as UTF-8.",
        )
        above, self._separator, header = max(
            splits, key=lambda s: len({*map(plain, s[2])} & {*KEYS})
        )
        # One more than the header, to see a row whose cells have slipped.
        spare = self._pl.col(f"c{len(header)}").str.strip_chars()
        scan = self._pl.scan_csv(
            self.file,
            has_header=False,
            separator=self._separator,
            skip_lines=above + 1,
            schema={f"c{place}": self._pl.String for place in range(len(header) + 1)},
            missing_columns="insert",
            truncate_ragged_lines=True,
            raise_if_empty=False,
            encoding="utf8-lossy",
            eol_char=lines[above][-1] if lines[above].endswith("\r") else "\n",
            glob=False,
        ).with_row_index(ROW, above + 2)
        slipped = scan.filter(spare != "").select(ROW).head(1)
        for row in slipped.collect(engine="streaming")[ROW]:
            raise MaddpgError(
                f"Row {row} has more cells than the header. Is there a '{self._separator}' in a "
                "number or a name?"
            )
        # A stray quote makes one cell of the rows up to the next.
        rows = rf"[\r\n]([^\r\n]*[{self._separator}]){{{len(header) - 1}}}"
        swallows = self._pl.any_horizontal(self._pl.exclude(ROW).str.contains(rows))
        for row in scan.filter(swallows).select(ROW).head(1).collect(engine="streaming")[ROW]:
            raise MaddpgError(f"Row {row} opens a quote that runs on over other rows.")
        return header, scan

    def _parquet(self) -> tuple[list[str], Any]:
        scan = self._pl.scan_parquet(self.file, glob=False)
        header = scan.collect_schema().names()
        renamed = scan.rename({name: f"c{place}" for place, name in enumerate(header)})
        return header, renamed.with_row_index(ROW, 1)

    def _find(self, name: str) -> list[int]:
        """A lone number may go without its ".0"."""
        lone = name.endswith(".0") and plain(f"{name[:-1]}1") not in self._places
        alike = self._places.get(plain(name)) or self._places.get(plain(name[:-2]), []) * lone
        return [place for place in alike if self._header[place].strip() == name] or alike

    def _column(self, name: str) -> str:
        places = self._find(name)
        refuse_if(len(places) > 1, printable(f"It has {len(places)} columns named {name}."))
        if not places:
            had = ", ".join(self._header[:30]) + ", ..." * (len(self._header) > 30)
            raise MaddpgError(printable(f"The column {name} is missing. It has {had}."))
        return f"c{places[0]}"

    def _cells(self, name: str) -> Any:
        return self._pl.col(self._column(name)).cast(self._pl.String).str.strip_chars()

    def _has_decimal_commas(self, names: Sequence[str]) -> bool:
        if self._separator == ",":
            return False
        cell = self._pl.col("value")
        cells = self._scan.select(ROW, **{name: self._cells(name) for name in names})
        marked = cells.unpivot(index=ROW).filter(cell.str.contains("[.,]"))
        figures = cell.str.contains(",").any().alias("commas"), cell.str.contains(GROUPED).all()
        commas, grouped = marked.select(*figures).collect(engine="streaming").row(0)
        for row, name, text in marked.head(1).collect().rows() if grouped else ():
            raise MaddpgError(
                f"Row {row}, column {printable(name)}: '{text}' has two readings, since its mark "
                "may part thousands. Save numbers without those, or with commas between cells."
            )
        return bool(commas)

    def _number(self, name: str, commas: bool) -> Any:
        """Infinite where a cell holds no number. Beside decimal commas, 1.234 has two readings."""
        pl, column = self._pl, self._column(name)
        if self._types[column].is_numeric() or self._types[column] == pl.Boolean:
            return pl.col(column).cast(pl.Float64)
        marks = {"\N{MINUS SIGN}": "-"} | ({".": "?", ",": "."} if commas else {})
        text = self._cells(name).replace("", None).str.replace_many(marks)
        word = text.str.to_lowercase().replace_strict(WORDS, default=np.inf)
        return pl.when(text.is_not_null()).then(text.cast(pl.Float64, strict=False).fill_null(word))

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (OSError, csv.Error, self._pl.exceptions.PolarsError) as error:
            reason = str(error).strip().split("\n")[0]
            hint = " Does a cell hold a lone quote?" * ("malformed" in reason)
            raise MaddpgError(printable(f"It cannot be read: {reason:.200}{hint}")) from error


def is_parquet(file: Path) -> bool:
    return file.suffix.lower() == ".parquet"
