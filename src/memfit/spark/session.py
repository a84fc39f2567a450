"""On the driver: Spark's settings, and running a function of ours on executors."""

import json
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import pyarrow as pa
from pyspark.errors import PythonException
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql.types import StructType
from threadpoolctl import threadpool_limits

from memfit.errors import InputError, MemfitError
from memfit.job.children import Json, error_as_json, error_from_json
from memfit.memory.allocator import settle_process
from memfit.memory.sizes import MIB
from memfit.spark.room import OUT_OF_ADDRESSES
from memfit.spark.shares import Executors, Setting, describe_executors, spark_bytes
from memfit.tables.output.builders import builder_for

Batches = Iterator[Any]  # of Arrow

BATCH_SETTING = "spark.sql.execution.arrow.maxBytesPerBatch"
_BATCH_BYTES = 2 * MIB


def session_of(df: object, name: str = "df") -> SparkSession:
    if not isinstance(df, DataFrame):
        raise InputError(f"{name} must be a Spark DataFrame, not a {type(df).__name__}")
    return classic(df.sparkSession)


def classic(spark: SparkSession) -> SparkSession:
    if type(spark).__module__.startswith("pyspark.sql.connect"):
        raise InputError("memfit.spark does not run through Spark Connect: submit the job with spark-submit")
    return spark


def setting_of(spark: SparkSession) -> Setting:
    return lambda name: spark.conf.get(name, None)


def executors_of(spark: SparkSession) -> Executors:
    return describe_executors(setting_of(spark))


def bound_batches(spark: SparkSession) -> int:
    """The size at which Spark ends a batch that it sends to Python.

    A worker holds three at once, Spark's default is 64 MiB, and no single query can ask for less.
    """
    if not (size_bytes := spark_bytes(setting_of(spark), BATCH_SETTING, bare_unit=1)):
        spark.conf.set(BATCH_SETTING, str(size_bytes := _BATCH_BYTES))
    return size_bytes


@cache
def settle_worker() -> None:
    """Call before a task's first batch is read: Arrow's usual allocator would then map a whole GiB."""
    settle_process()
    pa.set_memory_pool(pa.system_memory_pool())
    threadpool_limits(1, user_api="blas")  # numpy was imported before we could say so


def map_batches(
    df: DataFrame, work: Callable[[Batches], Batches], schema: StructType | str, barrier: bool = False
) -> DataFrame:
    def settled(batches: Batches) -> Batches:
        settle_worker()
        yield from work(batches)

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*pandas", FutureWarning)  # no pandas is used
        return df.mapInArrow(settled, schema, barrier)


def batch_of(**columns: tuple[Any, list[Any]]) -> Any:
    """From each column's Arrow type and values. `pyarrow.array` would import pandas."""
    builders = [builder_for(type) for type, _ in columns.values()]
    for builder, (_, values) in zip(builders, columns.values(), strict=True):
        builder.extend(values)
    return pa.RecordBatch.from_arrays([builder.finish() for builder in builders], list(columns))


def ask_executor(spark: SparkSession, work: Callable[[], Json]) -> Json:
    """Run `work` in one task. An error of ours is raised here, as itself."""

    def task(batches: Batches) -> Batches:
        for _ in batches:  # a worker that leaves input unread is not used again
            pass
        try:
            answer = work()
        except MemfitError as error:
            answer = error_as_json(error)
        yield batch_of(answer=(pa.string(), [json.dumps(answer)]))

    with needing_memfit():
        (row,) = map_batches(spark.range(1, numPartitions=1), task, "answer string").collect()
    answer: Json = json.loads(row.answer)
    if "raised" in answer:
        raise error_from_json(answer)
    return answer


@contextmanager
def needing_memfit() -> Iterator[None]:
    try:
        yield
    except PythonException as error:
        if "No module named 'memfit'" in str(error):
            raise MemfitError(
                "the executors' Python cannot import memfit: install it there, or point PYSPARK_PYTHON at a "
                "Python that has it"
            ) from None
        if any(sign in str(error) for sign in ("failed to map segment", "MemoryError", "std::bad_alloc")):
            raise MemfitError(OUT_OF_ADDRESSES) from error
        raise
