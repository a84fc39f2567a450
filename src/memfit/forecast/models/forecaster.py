"""What every forecaster provides."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, Final

import numpy as np
from numpy.typing import NDArray

from memfit.errors import InputError
from memfit.forecast.models.parameters import Tensors
from memfit.forecast.models.workspace import Workspace
from memfit.forecast.request import ForecastRequest, Traits
from memfit.models.settings import Settings

Doubles = NDArray[np.float64]

# Of a tile, for even the shortest series: so a tile's rows also bound what is held for each of its series.
FEWEST_ROWS: Final = 16


class Forecaster(ABC):
    """A model's shapes and its arithmetic. It holds no weights: those come with a `Workspace`.

    Series are scaled in float64, so that a small movement on a large level is not lost.
    """

    is_sampled: ClassVar[bool] = False
    traits: Traits
    tensors: Tensors
    token_flops: int
    width: int  # of a token's state

    @abstractmethod
    def rows(self, points: int, request: ForecastRequest) -> int:
        """The room that a series takes in a tile, in tokens."""

    @abstractmethod
    def scratch_floats(self, rows: int, request: ForecastRequest) -> int:
        """The most that a tile of `rows` takes from its workspace."""

    @abstractmethod
    def series_bytes(self, request: ForecastRequest) -> int:
        """What `forecast` holds outside the workspace for each series, apart from history and result."""

    @abstractmethod
    def spare_bytes(self, request: ForecastRequest) -> int:
        """And what it holds there for one series at a time."""

    @abstractmethod
    def forecast(
        self, work: Workspace, histories: Sequence[Doubles], request: ForecastRequest
    ) -> list[Doubles]:
        """For each history, the median and then `request.levels`, as [1 + levels, horizon].

        Histories come shortest first. Each starts with a number, varies, and has NaN for its gaps.
        """


def require(config: Settings, holds: bool, what: str) -> None:
    if not holds:
        raise InputError(f"{config.path}: memfit runs this family only where {what}")
