"""From a log's timestamps to numbered steps."""

import re
import zoneinfo
from collections.abc import Callable
from datetime import datetime, timedelta
from typing import Any, NamedTuple

import numpy as np

from maddpg.core.errors import require

EPOCH, HOUR = datetime(1970, 1, 1), 3600
JITTER = 0.3  # the share of the usual interval by which one step may be longer or shorter
PARTS = r"^(.*?)[ T]*(?:(\d\d?:\d\d(?::\d\d)?)([.,]\d+)?(.*))?$"  # date, clock, fraction, zone
DAY_AND_MONTH = r"^(\d\d?)[-./ ]+(\d\d?)\b"
DIGITS_OF_A_DATE = r"^(19|20)\d\d(0[1-9]|1[0-2])[0-3]\d(\d{4}|\d{6})?$"


class Timestamps(NamedTuple):
    """For each row, in the order of the file."""

    text: Any  # a polars Series
    episode: np.ndarray
    agent: np.ndarray
    refuse: Callable[[np.ndarray, str], None]  # the rows that are wrong, and why

    def steps(self) -> np.ndarray:
        """They rise by 1 over the usual interval, and by more over a hole."""
        numbers = self.text.str.replace(",", ".").cast(float, strict=False).to_numpy()
        if np.isfinite(numbers).all() and not self.text.str.contains(DIGITS_OF_A_DATE).all():
            return self._number(numbers)
        first, second = (self.text.str.extract(DAY_AND_MONTH, i).cast(int) for i in (1, 2))
        orders = [True] if (first > 12).any() else [False]
        if orders == [False] and (first != second).any() and not (second > 12).any():
            orders.append(True)
        self.refuse((second > 12).fill_null(False).to_numpy() & orders[0], "has its month first")
        readings = sorted((self._seconds(dayfirst) for dayfirst in orders), key=self._misfit)
        best, other = readings[0], readings[-1]
        if best is not other and self._misfit(best)[0] == self._misfit(other)[0]:
            ranks = [np.unique(self._number(x), return_inverse=True)[1] for x in (best, other)]
            two = "has two readings, day first and month first. Write dates as 2026-01-31"
            self.refuse((best != other) & (ranks[0] != ranks[1]).any(), two)
        return self._number(best)

    def _seconds(self, dayfirst: bool) -> np.ndarray:
        """Dates and clock times are parsed apart, since each has few distinct values."""
        parse, zoned = require("dateutil.parser", "tables").parse, set()

        def seconds(text: str) -> float:
            if not text:
                return 0
            midnight = text.startswith("24:")  # at the end of its day
            text = re.sub(r"^24:", "00:", re.sub(r"(UTC|GMT)(?=[+-])|\[.*\]", "", text))
            swap = dayfirst and bool(re.match(DAY_AND_MONTH, text))
            try:
                when = parse(text, default=EPOCH, dayfirst=swap, tzinfos=lambda _, offset: offset)
                offset = when.utcoffset() or timedelta()
            except (ValueError, OverflowError):
                return np.nan
            if ":" in text:
                zoned.add(when.tzinfo is not None)
            return (when.replace(tzinfo=None) - offset - EPOCH).total_seconds() + 86400 * midnight

        date, clock, fraction, zone = self.text.str.extract_groups(PARTS).struct.unnest()
        total = fraction.str.replace(",", ".").cast(float).fill_null(0).to_numpy()
        for part in (date.fill_null("?"), (clock + zone).fill_null("")):
            values = {text: float(seconds(text)) for text in part.unique()}
            total = total + part.replace_strict(values).to_numpy()
        self.refuse(np.isnan(total), "is not a date or a time")
        return total if zoned == {True} else min([total, *self._in_zones(total)], key=self._misfit)

    def _in_zones(self, local: np.ndarray) -> list[np.ndarray]:
        """The readings in each time zone whose clocks change where the log's seem to."""
        before, after, usual = self._intervals(local)
        shift = abs(after - before - usual)
        odd = (after - before < usual / 2) | (abs(shift - HOUR) <= JITTER * usual)
        odd &= shift > JITTER * usual
        if not odd.any():
            return []
        hourly = np.unique(before[odd] // HOUR, return_index=True)[1]
        pairs = np.column_stack([before[odd], after[odd]])[hourly].ravel()
        marks = [(EPOCH + timedelta(seconds=x)).replace(fold=f) for x in pairs for f in (0, 1)]
        zones = {}
        for name in sorted(zoneinfo.available_timezones() - {"localtime"}):
            offsets = tuple(map(zoneinfo.ZoneInfo(name).utcoffset, marks))
            if offsets[::4] != offsets[3::4]:
                zones[offsets] = name

        # The hour that comes twice is told apart by the order of the rows.
        pl = require("polars", "tables")
        rows = pl.DataFrame({"time": local, "agent": self.agent, "episode": self.episode})
        time = pl.col("time")
        again = time < time.cum_max().shift().over("episode", "agent") + usual / 2
        if local[0] > local[-1]:
            again = time < time.cum_max(reverse=True).shift(-1).over("episode", "agent") + usual / 2
        which = pl.when(again).then(pl.lit("latest")).otherwise(pl.lit("earliest"))
        naive = (time * 1e6).cast(pl.Int64).cast(pl.Datetime("us")).dt
        found = (
            rows.select(naive.replace_time_zone(z, ambiguous=which, non_existent="null").dt.epoch())
            for z in zones.values()
        )
        return [x["time"].to_numpy() / 1e6 for x in found if not x["time"].has_nulls()]

    def _intervals(self, time: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
        """The times of each two successive rows of an agent, and the usual interval."""
        order = np.lexsort((time, self.agent, self.episode))
        same = (np.diff(self.agent[order]) == 0) & (np.diff(self.episode[order]) == 0)
        before, after = time[order[:-1][same]], time[order[1:][same]]
        return before, after, _usual(after - before)

    def _misfit(self, time: np.ndarray) -> tuple[int, float]:
        """How many intervals are not one step, and how long those are."""
        before, after, usual = self._intervals(time)
        odd = abs(after - before - usual) > JITTER * usual
        return odd.sum(), (after - before)[odd].sum()

    def _number(self, time: np.ndarray) -> np.ndarray:
        order = np.lexsort((time, self.episode))
        time, usual = time[order], self._intervals(time)[2]
        begins = np.diff(self.episode[order], prepend=-1) != 0
        # Agents that act together are logged nearly together, and those that take turns are not.
        near = usual / 2 / min(len(np.unique(self.agent)), 3)
        new = begins | (np.diff(time, prepend=time[0]) > near)
        gaps = np.diff(time[new], prepend=time[0]) * ~begins[new]
        spans = gaps / _usual(gaps)
        advance = np.where(begins[new] | (abs(spans - 1) <= JITTER), 1, spans.round().clip(2))
        steps = np.empty(len(time))
        steps[order] = np.cumsum(advance)[np.cumsum(new) - 1]
        return steps


def _usual(gaps: np.ndarray) -> float:
    return float(np.quantile(gaps[gaps > 0], 0.5, method="lower")) if gaps.any() else 1.0
