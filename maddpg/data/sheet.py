"""A table's cells as numbers, in a row for each agent and step, and errors that point at one."""

import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from maddpg.core import memory
from maddpg.core.errors import MaddpgError, refuse_if, require, suggest
from maddpg.core.text import printable
from maddpg.data.columns import AGENT, DATE, EPISODE, MAX_ROWS, STEP, TIMES
from maddpg.data.formats import ROW, scan_table
from maddpg.data.timestamps import Timestamps

BYTES_A_CELL = 24  # while it is sorted, checked and laid out
WORDS = {"true": 1.0, "false": 0.0, "yes": 1.0, "no": 0.0}
BLANK = r"(?i)^(|-|na[nt]?|n/a|null|none|#n/a|#nv|#[a-z/0]+[!?])$"  # with a spreadsheet's errors
BLANK_LABELS = ["", "NaN", "#N/A"]
GROUPED = r"^[-+\u2212]?[1-9]\d{0,2}([.,]\d{3})+$"  # as with marks between thousands


def plain(name: str) -> str:
    """The same for names that differ only in how they were typed or saved."""
    text = printable(unicodedata.normalize("NFKC", name)).strip().strip('"').removeprefix("'")
    return text.casefold().replace(" ", "_")


class Sheet:
    """Its rows come in order of episode and step, without those that have no place in it."""

    def __init__(self, file: Path, agents: Sequence[str]) -> None:
        self._agents, self._pl = agents, require("polars", "tables")
        refuse_if(not file.is_file(), f"There is no file {file.absolute()}.")
        with _reading():
            self._header, self._scan, self._separator = scan_table(file.absolute())
            self._types = self._scan.collect_schema()
        self._places: dict[str, list[int]] = {}
        for place, name in enumerate(self._header):
            self._places.setdefault(plain(name), []).append(place)
        self._clock = next((name for name in (STEP, *TIMES) if self._find(name)), STEP)
        prefixes = tuple(f"{plain(agent)}." for agent in agents)
        named = len(agents) == 1 or any(name.startswith(prefixes) for name in self._places)
        self._is_wide = named and not self._find(AGENT)

    def __contains__(self, name: str) -> bool:
        return any(self.has(name, a) for a in (self._agents if self._is_wide else [None]))

    def has(self, name: str, agent: str | None) -> bool:
        return bool(self._find(self._heading(name, agent)))

    def is_shared(self, name: str) -> bool:
        """Whether one cell serves every agent."""
        return self._is_wide and self._heading(name, self._agents[0]) == name

    def load(self, needed: Mapping[str, Sequence[str]], optional: Sequence[str]) -> None:
        """Read the keys, and these columns of numbers: those `needed` by each agent, and others."""
        pl, views = self._pl, {}
        every = {None: [name for names in needed.values() for name in names]}
        for agent, names in (needed if self._is_wide else every).items():
            wanted = [*names, *(name for name in optional if self.has(name, agent))]
            views[agent] = {name: self._heading(name, agent) for name in wanted}
        headings = list(dict.fromkeys(name for view in views.values() for name in view.values()))
        with _reading():
            count = self._scan.select(pl.len()).collect().item() * len(views)
            refuse_if(count > MAX_ROWS, f"It has {count:,} rows, and the limit is {MAX_ROWS:,}.")
            refuse_if(
                (size := BYTES_A_CELL * count * max(map(len, views.values()))) > memory.available(),
                f"Its {count:,} rows need {size / 1e9:,.1f} GB, which is more than is free.",
            )
            keys, commas = self._keys(), self._has_decimal_commas(headings)
            numbers = {name: self._number(name, commas).cast(pl.Float32) for name in headings}
            if self._clock == STEP:
                keys[STEP] = self._number(STEP, commas)
            frame = self._scan.select(ROW, **keys, **numbers)
            frame = frame.filter(pl.any_horizontal(pl.exclude(ROW).is_not_null()))
            frame = frame.collect(engine="streaming")
        found, frame = len(frame), frame.drop_nulls([*keys])
        self.unplaced = found - len(frame)
        refuse_if(frame.is_empty(), f"It has no rows with a {self._clock} below its header.")
        self._frame = frame.with_columns(self._episodes(frame))
        self._frame = self._stacked(views) if self._is_wide else self._with_agents()
        self._frame = self._frame.sort(ROW, maintain_order=True)
        self.may_have_holes = self._clock != STEP or len(self._frame) < found * len(views)
        if self._clock != STEP:
            rows = self._frame[STEP], self.key(EPISODE), self.key(AGENT)
            times = Timestamps(*rows, lambda wrong, why: self.refuse(wrong, [STEP], why))
            self._frame = self._frame.with_columns(pl.Series(STEP, times.steps()))
        self._frame = self._frame.sort(EPISODE, STEP, maintain_order=True)

    def key(self, name: str) -> np.ndarray:
        """Each row's ROW in the file, the rank of its EPISODE, or the index of its AGENT."""
        return self._frame[name].to_numpy()

    def numbers(self, names: Sequence[str], rows: Any = slice(None)) -> np.ndarray:
        """(rows, names), with NaN for an empty cell."""
        values = self._frame[rows].select(names).to_numpy(writable=True)
        self.refuse(np.isinf(values), names, "is not a finite number", rows)
        return values

    def flags(self, name: str) -> np.ndarray:
        """An empty cell is false, and so is a column that was not loaded."""
        if name not in self._frame:
            return np.zeros(len(self._frame), bool)
        values = np.nan_to_num(self.numbers([name])[:, 0])
        self.refuse((values != 0) & (values != 1), [name], "is neither true nor false")
        return values == 1

    def refuse(
        self, wrong: np.ndarray, names: Sequence[str], problem: str, rows: Any = slice(None)
    ) -> None:
        """If any of (rows, names) is `wrong`, name the one that comes first in the file."""
        if not wrong.any():
            return
        at, columns = np.nonzero(wrong.reshape(len(wrong), -1))
        numbers = self.key(ROW)[rows][at]
        row, name = numbers.min(), names[columns[first := numbers.argmin()]]
        agent = self._agents[self.key(AGENT)[rows][at[first]]] if self._is_wide else None
        name = self._clock if name == STEP else self._heading(name, agent)
        cell = self._scan.filter(self._pl.col(ROW) == row).select(self._cells(name)).collect()
        shown = f"'{cell.item():.40}'" if cell.item() else "the empty cell"
        raise MaddpgError(printable(f"Row {row}, column {name}: {shown} {problem}."))

    def _keys(self) -> dict[str, Any]:
        labels = [EPISODE] * bool(self._find(EPISODE)) + [AGENT] * (not self._is_wide)
        keys = {name: self._cells(name).replace(BLANK_LABELS, None) for name in labels}
        time = self._text(self._clock)
        if self._clock != STEP and self._find(DATE):
            date = self._text(DATE).str.replace(r"[ T]00:00:00.*", "")
            dateless = time.str.contains(r"^\d\d?:")
            time = self._pl.when(dateless).then(date + " " + time).otherwise(time)
        return keys | {STEP: time}

    def _episodes(self, frame: Any) -> Any:
        if EPISODE not in frame:
            return self._pl.lit(1.0).alias(EPISODE)
        numbered = frame[EPISODE].cast(float, strict=False)
        exact = not numbered.has_nulls() and ((numbered % 1 == 0) & (numbered.abs() < 2**53)).all()
        return (numbered if exact else frame[EPISODE]).rank("dense").cast(float)

    def _with_agents(self) -> Any:
        places, known = {}, self._agents
        for label in self._frame[AGENT].unique():
            alike = [i for i, name in enumerate(known) if plain(name) == plain(label)]
            exact = [i for i in alike if known[i] == label.removeprefix("'")] or alike
            places[label] = exact[0] if len(exact) == 1 else -1
        found = self._frame[AGENT].replace_strict(places, return_dtype=self._pl.Int32)
        self.refuse(found.to_numpy() < 0, [AGENT], f"is not an agent. {suggest('', known)[:-1]}")
        return self._frame.with_columns(found)

    def _stacked(self, views: Mapping[Any, Mapping[str, str]]) -> Any:
        """A row for each agent that has an observation or an action of its own in a wide row."""
        pl, parts = self._pl, []
        for index, view in enumerate(views.values()):
            fields = [name for name in view if name.startswith(("observation.", "action."))]
            own = [view[name] for name in fields if view[name] != name] or fields
            rows = self._frame.filter(pl.any_horizontal(pl.col(own).is_not_null()))
            parts.append(rows.select(ROW, EPISODE, STEP, pl.lit(index).alias(AGENT), **view))
        return pl.concat(parts, how="diagonal")

    def _heading(self, name: str, agent: str | None) -> str:
        """In a wide table a column has its agent's name, unless it serves them all."""
        if not self._is_wide:
            return name
        if self._find(own := f"{agent}.{name}"):
            return own
        prefixed = any(self._find(f"{other}.{name}") for other in self._agents)
        shared = self._find(name) and not prefixed and not name.startswith("action.")
        return name if shared or len(self._agents) == 1 else own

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
        pl, column = self._pl, self._column(name)
        cells, kind = pl.col(column), self._types[column]
        if kind == pl.Duration and name == self._clock:
            cells = cells.to_physical()
        elif kind != pl.String and not kind.is_numeric():
            with _reading(f"Its column {name}, of type {kind},"):
                self._scan.select(cells.cast(pl.String)).collect()
        return cells.cast(pl.String).str.strip_chars()

    def _text(self, name: str) -> Any:
        """Null where a cell is blank."""
        cells = self._cells(name)
        return self._pl.when(~cells.str.contains(BLANK)).then(cells)

    def _has_decimal_commas(self, names: Sequence[str]) -> bool:
        if self._separator == ",":
            return False
        cell = self._pl.col("value")
        cells = self._scan.select(ROW, **{name: self._cells(name) for name in names})
        marked = cells.unpivot(index=ROW).filter(cell.str.contains("[.,]"))
        checks = cell.str.contains(",").any().alias("commas"), cell.str.contains(GROUPED).all()
        commas, grouped = marked.select(*checks).collect(engine="streaming").row(0)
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
            return pl.col(column).cast(pl.Float64).fill_nan(None)
        marks = {"\N{MINUS SIGN}": "-"} | ({".": "?", ",": "."} if commas else {})
        text = self._text(name).str.replace_many(marks)
        word = text.str.to_lowercase().replace_strict(WORDS, default=np.inf)
        return pl.when(text.is_not_null()).then(text.cast(pl.Float64, strict=False).fill_null(word))


@contextmanager
def _reading(subject: str = "It") -> Iterator[None]:
    try:
        yield
    except MaddpgError:
        raise
    except Exception as error:  # a damaged file raises anything, in any of the readers
        reason = str(error).strip().split("\n")[0]
        hint = " Does a cell hold a lone quote?" * ("malformed" in reason)
        raise MaddpgError(printable(f"{subject} cannot be read: {reason:.200}{hint}")) from error
