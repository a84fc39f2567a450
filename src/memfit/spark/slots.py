"""How many tasks a barrier stage can have: all of them must run at once."""

import time

from pyspark.sql import SparkSession

from memfit.errors import InputError
from memfit.memory.limits import usable_cores
from memfit.spark.session import executors_of, setting_of

_PATIENCE_SECONDS = 60  # for executors that are starting
_SETTLED_SECONDS = 3  # with no new executor, where the settings do not say how many will come
_POLL_SECONDS = 0.1


def count_tasks(spark: SparkSession, asked: int | None, most: int) -> int:
    """`asked`, once there are slots for it; by default, a task for each slot up to `most`."""
    executors = executors_of(spark)
    dynamic = (setting_of(spark)("spark.dynamicAllocation.enabled") or "").strip().lower() == "true"
    if dynamic and not executors.is_local:
        raise InputError(
            "training runs in a barrier stage, which Spark refuses under dynamic allocation: start the "
            "application with spark.dynamicAllocation.enabled=false, and set spark.executor.instances"
        )
    promised = None
    if executors.count and (executors.cores or executors.is_local):
        promised = executors.count * executors.slots(usable_cores())
    wanted = asked or most
    slots = _wait(spark, min(wanted, promised or wanted), patient=bool(asked or promised))
    if slots < (asked or 1):
        fewer = f"give workers={slots} or fewer, " * (slots > 0)
        raise InputError(
            f"training needs {asked or 1} task slot{'s' * ((asked or 1) > 1)} at once, in a barrier stage, "
            f"and the cluster has {slots}: {fewer}add executors or cores (spark.executor.instances, "
            "spark.executor.cores), or lower spark.task.cpus"
        )
    return asked or min(slots, most)


def _wait(spark: SparkSession, wanted: int, patient: bool) -> int:
    # PySpark has no call for this. It is the count that Spark's scheduler checks a barrier stage against.
    context = spark.sparkContext._jsc.sc()
    profile = context.resourceProfileManager().defaultResourceProfile()
    slots, changed = 0, time.monotonic()
    while True:
        now, found = time.monotonic(), int(context.maxNumConcurrentTasks(profile))
        slots, changed = (found, now) if found > slots else (slots, changed)
        if found >= wanted or now - changed > (
            _PATIENCE_SECONDS if patient or not found else _SETTLED_SECONDS
        ):
            return found
        time.sleep(_POLL_SECONDS)
