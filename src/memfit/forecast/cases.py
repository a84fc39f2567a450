"""The forecasts that a table asks for, in the order of the output, and what the model reads for each."""

import shlex
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Final

import numpy as np

from memfit.errors import InputError
from memfit.forecast.categories import by_rank, by_target
from memfit.forecast.models.forecaster import Doubles
from memfit.forecast.models.groups import UNKNOWN, JointSeries
from memfit.forecast.series.covariates import NO_ROW, READ_BYTES, CovariateTable
from memfit.forecast.series.gather import Findings
from memfit.forecast.series.histories import Histories, Series, SeriesRows, Unfit, kept_points
from memfit.forecast.series.store import PointStore
from memfit.tables.columns import listed
from memfit.tables.rejections import Rejections

Case = tuple[
    list[tuple[int, Series]], Doubles | JointSeries
]  # its forecasts, with their numbers; and its input

_CATEGORIES_AT_ONCE: Final = 8
_MOST_NOTED: Final = 3  # ways in which series differ in what is known ahead
_MOST_LEARNED: Final = 256  # series in a group; the model's makers advise about 100
_LABEL_BYTES: Final = 400


@dataclass(frozen=True)
class Grouping:
    """What the flags say."""

    is_joint: bool = False
    known_ahead: tuple[str, ...] | None = None  # None: as far as the table has them


def building_bytes(covariates: int, context: int, horizon: int, is_ranked: bool) -> int:
    """Beside the group itself: the table's records, and the rows that categories are encoded from."""
    kept = kept_points(context)
    categories = kept * (8 * (min(covariates, _CATEGORIES_AT_ONCE) + 12) + _LABEL_BYTES * is_ranked)
    return bool(covariates) * (8 * READ_BYTES + categories + 2 * 8 * covariates * (context + horizon))


class Cases:
    """Making one checks every series of the shard."""

    def __init__(
        self,
        store: PointStore,
        findings: Findings,
        histories: Histories,
        grouping: Grouping,
        shard: tuple[int, int],
        skips: bool,
    ) -> None:
        self._store, self._findings, self._histories = store, findings, histories
        self._grouping, self._shard, self._table = grouping, shard, findings.covariates
        # The columns of a wide table have the same covariates, which a joint forecast reads once.
        self._shares_covariates = grouping.is_joint and not findings.is_long and bool(self._table)
        self.series = self.longest = self._unfit = 0  # those that can be forecast; a history's most points
        self._leads: set[tuple[int, ...]] = set()
        self._ends: list[tuple[int, str]] = []  # of the first series' histories, and its name
        rejections = Rejections()
        for name in self._names():
            try:
                self._check(name)
                self.series += 1
            except Unfit as unfit:
                bad = store.bad_row(unfit.point, unfit.reason, name)
                if not skips:
                    raise InputError(
                        f"{bad.place}: {bad.reason}. --skip-bad-rows sets such series aside and goes on"
                    ) from None
                rejections.add(bad)
                store.set_aside(name, bad)
                self._unfit += 1
        if shard[1] == 1:  # a shard may rightly get only the odd bad one
            rejections.refuse_if_most(self._unfit, self.series, "series")
        if grouping.is_joint and self.series > _MOST_LEARNED:
            findings.notes.append(
                f"--joint forecasts all {self.series:,} series as one group. The model's makers advise "
                "groups of about 100, so compare it by --backtest with a forecast of each series alone"
            )

    @property
    def total(self) -> int:
        """Of forecasts: one for each series and cutoff."""
        return self.series * self._histories.count

    @property
    def targets(self) -> int:
        """In a group."""
        return max(1, self.series) if self._grouping.is_joint else 1

    @property
    def members(self) -> int:
        covariates = len(self._table.names) if self._table else 0
        return self.targets + covariates * (1 if self._shares_covariates else self.targets)

    def place(self, number: int) -> tuple[int, int]:
        """A forecast's series and cutoff. A joint backtest goes cutoff by cutoff."""
        if self._grouping.is_joint:
            return number % self.series, number // self.series
        return divmod(number, self._histories.count)

    def each(self, is_wanted: Callable[[int], bool]) -> Iterator[Case]:
        """Those that have a wanted forecast."""
        count, of = self._histories.count, self._histories.of
        if self._grouping.is_joint:
            for cutoff in range(count):
                if any(map(is_wanted, numbers := range(cutoff * self.series, (cutoff + 1) * self.series))):
                    yield self._case(numbers, (one for name in self._usable() for one in of(name, [cutoff])))
            return
        for at, name in enumerate(self._usable()):
            if cutoffs := [cutoff for cutoff in range(count) if is_wanted(at * count + cutoff)]:
                for cutoff, series in zip(cutoffs, of(name, cutoffs), strict=True):
                    yield self._case([at * count + cutoff], [series])

    def _names(self) -> Iterator[str]:
        return islice(self._store.names(), self._shard[0], None, self._shard[1])

    def _usable(self) -> Iterator[str]:
        return (name for name in self._names() if not (self._unfit and self._store.is_set_aside(name)))

    def _check(self, name: str) -> None:
        histories, ends, longest = self._histories, [], 0
        for at, series in enumerate(histories.of(name, range(histories.count))):
            ends.append((series.end[0], name))
            longest = max(longest, len(series.history))
            if self._grouping.is_joint and self._ends and ends[at][0] != self._ends[at][0]:
                self._misaligned(series, self._ends[at][1])
        if self._table and series.rows:
            self._check_leads(self._table, series, series.rows)
        self._ends, self.longest = self._ends or ends, max(self.longest, longest)

    def _misaligned(self, series: Series, first: str) -> None:
        """The model sees steps and no times, so it takes all the histories of a group to end together."""
        histories = self._histories
        differ = f"{histories.called(series.name)} and {histories.called(first)}"
        if series.outcome:
            raise Unfit(
                series.end[1],
                f"{differ} have different cutoffs, so with --joint one would see past the other's: end them "
                "at the same time, with the same step",
            )
        if self._shares_covariates:
            raise Unfit(
                series.end[1],
                f"{differ} end at different times, so with --joint they cannot share --covariates: end them "
                "in the same row",
            )
        if not any(note.startswith("with --joint") for note in self._findings.notes):
            self._findings.notes.append(
                f"with --joint, series are lined up at their last values, and {differ} end at different times"
            )

    def _check_leads(self, table: CovariateTable, series: Series, rows: SeriesRows) -> None:
        called, horizon = self._histories.called(series.name), self._histories.horizon
        if self._grouping.known_ahead and not series.outcome and (rows.ahead == NO_ROW).all():
            raise Unfit(
                series.end[1],
                f"{called} has no rows at the times of its forecast, for what --known-ahead names: add them, "
                "with the covariates filled in and the value left empty",
            )
        leads = self._lead(table, rows, bool(series.outcome))
        if self._grouping.known_ahead is None:
            _refuse_empty_futures(table, rows, leads, called)
        if leads not in self._leads and len(self._leads) < _MOST_NOTED:
            self._leads.add(leads)
            by_lead: dict[int, list[str]] = {}
            for name, lead in sorted(zip(table.names, leads, strict=True), key=lambda pair: -pair[1]):
                by_lead.setdefault(lead, []).append(name)
            said = {0: "past-only", horizon: "known ahead"}
            parts = [
                f"{said.get(lead, f'known for {lead:,} of the {horizon:,} steps ahead')}: {listed(names)}"
                for lead, names in islice(by_lead.items(), _MOST_NOTED + 1)
            ]
            whose = f" of {called}" * (len(self._leads) > 1)
            self._findings.notes.append(f"the covariates{whose} are {'; '.join(parts)}")
            self._findings.notes.extend(self._doubts(table, rows, leads, bool(series.outcome)))

    def _doubts(
        self, table: CovariateTable, rows: SeriesRows, leads: tuple[int, ...], is_backtest: bool
    ) -> list[str]:
        """Notes on what a flag may have been meant to say."""
        notes, columns = [], range(len(table.names))
        if marks := [
            table.names[at]
            for at, past in zip(columns, table.read(rows.history, columns), strict=True)
            if at not in table.categories and _is_one_mark(past[rows.history != NO_ROW])
        ]:
            notes.append(
                f"the cells of {listed(marks)} have one number or are empty, which is read as a gap. If the "
                "number marks an event, name the column in --categorical"
            )
        if self._grouping.known_ahead is None and is_backtest and not any(leads):
            notes.append("--known-ahead names the covariates that a backtest may read beyond its cutoffs")
        return [note for note in notes if note not in self._findings.notes]

    def _lead(self, table: CovariateTable, rows: SeriesRows, is_backtest: bool) -> tuple[int, ...]:
        """For how many steps each covariate is known: at a cutoff, as many as after the last value."""
        horizon, named = self._histories.horizon, self._grouping.known_ahead
        with_rows = _reach(rows.beyond != NO_ROW)
        if named is not None:
            return tuple((horizon if is_backtest else with_rows) * (name in named) for name in table.names)
        return tuple(map(_reach, ~np.isnan(table.read(rows.beyond, range(len(table.names))))))

    def _case(self, numbers: Iterable[int], several: Iterable[Series]) -> Case:
        labelled, histories, futures = [], list[Doubles](), list[Doubles]()
        shared: Series | None = None
        for number, series in zip(numbers, several, strict=True):
            labelled.append((number, replace(series, rows=None)))
            if not self._shares_covariates:
                self._add_covariates(series, histories, futures)
            elif not shared or len(series.history) > len(shared.history):
                shared = series
        if shared:
            self._add_covariates(shared, histories, futures)
        targets = [series.history for _, series in labelled]
        if len(targets) + len(histories) == 1:
            return labelled, targets[0]
        return labelled, JointSeries([*targets, *histories], [UNKNOWN] * len(targets) + futures, len(targets))

    def _add_covariates(self, series: Series, histories: list[Doubles], futures: list[Doubles]) -> None:
        if not ((table := self._table) and (rows := series.rows)):
            return
        leads, columns = self._lead(table, rows, bool(series.outcome)), range(len(table.names))
        past, ahead = table.read(rows.history, columns), table.read(rows.ahead[: max(leads)], columns)
        for start in range(0, len(table.categories), _CATEGORIES_AT_ONCE):
            some = table.categories[start : start + _CATEGORIES_AT_ONCE]
            for column, codes in zip(some, table.read(rows.past, some), strict=True):
                if self._shares_covariates and self.targets > 1:
                    seen = np.unique(codes[~np.isnan(codes)])
                    encode = by_rank(seen, list(map(self._store.label, seen.tolist())))
                else:
                    encode = by_target(codes, rows.values)
                past[column], ahead[column] = encode(past[column]), encode(ahead[column])
        ahead[:, rows.ahead[: max(leads)] == NO_ROW] = np.nan
        histories.extend(past)
        futures.extend(known[:lead] for known, lead in zip(ahead, leads, strict=True))


def _refuse_empty_futures(
    table: CovariateTable, rows: SeriesRows, leads: tuple[int, ...], called: str
) -> None:
    """Where a category's past has empty cells, those that end its future may be ordinary days, or unknown."""
    with_rows = _reach(rows.beyond != NO_ROW)
    if unsure := [
        table.names[at]
        for at in table.categories
        if leads[at] < with_rows and np.isnan(table.read(rows.past, [at])).any()
    ]:
        known = [name for name, lead in zip(table.names, leads, strict=True) if lead and name not in unsure]
        raise InputError(
            f"for {called}, the future of {listed(unsure)} ends in empty cells, and the past has some too. "
            "They may mean that nothing happens, as between holidays, or that nothing is known yet: give "
            f"--known-ahead {shlex.quote(','.join(known + unsure))} for the first, or --known-ahead "
            f"{shlex.quote(','.join(known))} for the second"
        )


def _is_one_mark(past: Doubles) -> bool:
    """As in a spreadsheet that has a 1 on the days of a promotion, and nothing on the others."""
    filled = past[~np.isnan(past)]
    return 0 < len(filled) < len(past) / 2 and not np.ptp(filled)


def _reach(is_known: np.ndarray) -> int:
    """Up to the last that is."""
    return int(np.flatnonzero(is_known)[-1]) + 1 if is_known.any() else 0
