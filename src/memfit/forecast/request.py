"""What is asked of a forecaster, and what it can give. A server's own process uses this, without numpy."""

from dataclasses import dataclass
from numbers import Real
from typing import Final

from memfit.errors import InputError, spelled

DEFAULT_LEVELS: Final = (0.1, 0.5, 0.9)
DEFAULT_SAMPLES: Final = 20
MOST_SAMPLES: Final = 1000
MOST_LEVELS: Final = 21
MOST_STEPS: Final = 100_000
MOST_COVARIATES: Final = 1000
USUAL_COVARIATES: Final = 8  # a loaded or served model keeps room for up to so many, unless it is told
# A served row is a series' points as doubles; or MessagePack after these bytes, which no point has.
WITH_COVARIATES: Final = b"\xff" * 8
LARGEST_VALUE: Final = 1e100  # a variance of these still fits a double


@dataclass(frozen=True)
class ForecastRequest:
    horizon: int
    levels: tuple[float, ...] = ()  # of the quantiles, besides the median
    samples: int = DEFAULT_SAMPLES
    seed: int = 0


@dataclass(frozen=True)
class Traits:
    family: str
    context: int  # the most points that the model reads
    patch: int  # points in a token
    pass_steps: int  # what one pass forecasts
    lowest_level: float | None  # None if it gives no quantiles
    highest_level: float | None
    reruns: int = 0  # how often each later pass reads the history again
    pass_tokens: int = 1  # what a pass costs besides, in tokens
    takes_groups: bool = False  # series that see each other: covariates, and joint forecasts

    def require_groups(self, what: str) -> None:
        if not self.takes_groups:
            raise InputError(
                f"{self.family} forecasts each series from its own past alone: leave out {what}, or use "
                "a Chronos-2 model, such as amazon/chronos-2"
            )

    def passes(self, horizon: int) -> int:
        return -(-horizon // self.pass_steps)

    def work_tokens(self, points: int, horizon: int) -> int:
        """About how many tokens' worth of arithmetic one series takes."""
        passes, later = self.passes(horizon), min(self.context, points + horizon // 2)
        read = points + (passes - 1) * self.reruns * later
        return -(-read // self.patch) + passes * self.pass_tokens

    def levels(self, given: object) -> tuple[float, ...]:
        """The quantiles to give, in rising order, for what --quantiles says."""
        low, high = self.lowest_level, self.highest_level
        levels = None if given is None else _read_levels(given)
        if low is None or high is None:
            if levels:
                raise InputError(
                    f"{self.family} gives one value per step and no quantiles: leave out "
                    f"{spelled('quantiles')}"
                )
            return ()
        if levels is None:
            return tuple(level for level in DEFAULT_LEVELS if low <= level <= high)
        if beyond := [level for level in levels if not low <= level <= high]:
            raise InputError(
                f"{self.family} gives quantiles from {low} to {high}, "
                f"and {spelled('quantiles')} asks for {beyond[0]}"
            )
        return levels


def _read_levels(given: object) -> tuple[float, ...]:
    refusal = InputError(
        f"{spelled('quantiles')} takes up to {MOST_LEVELS} numbers between 0 and 1, such as 0.1,0.5,0.9, "
        f"not {given!r:.80}"
    )
    try:
        if isinstance(given, str):
            given = [float(part) for part in given.split(",") if part.strip()]
        levels = [given] if isinstance(given, Real) else list(given)  # type: ignore[call-overload]
    except (ValueError, TypeError):
        raise refusal from None
    if len(levels) > MOST_LEVELS or not all(isinstance(level, Real) and 0 < level < 1 for level in levels):  # type: ignore[operator]
        raise refusal
    return tuple(sorted({float(str(level)) for level in levels}))  # a float32's 0.1 is 0.1
