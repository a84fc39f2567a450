"""What a pandas table holds where a reader of columns would miss it. pandas is never imported."""

import sys
from typing import Any


def categories_of(source: Any) -> list[str]:
    """The columns that pandas holds as categories, even if those are numbers."""
    pandas = sys.modules.get("pandas")
    if pandas is None or not isinstance(source, pandas.DataFrame):
        return []
    return [str(name) for name, dtype in source.dtypes.items() if isinstance(dtype, pandas.CategoricalDtype)]


def with_times(source: Any) -> Any:
    """An index of times gets a name, and periods become their first moments. The values are not copied."""
    pandas = sys.modules.get("pandas")
    if pandas is None or not isinstance(source, pandas.DataFrame):
        return source
    frame, index = source.copy(deep=False), source.index
    for at, dtype in enumerate(source.dtypes):
        if isinstance(dtype, pandas.PeriodDtype):
            frame.isetitem(at, source.iloc[:, at].array.to_timestamp())
    if isinstance(index, pandas.PeriodIndex):
        index = index.to_timestamp()
    if index.name is None and index.inferred_type in ("datetime64", "datetime", "date"):
        index = index.rename("__index_level_0__")  # as in Parquet
    frame.index = index
    return frame
