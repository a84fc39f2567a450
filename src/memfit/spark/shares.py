"""A Python worker's share of its executor's memory, from Spark's settings. Pure arithmetic."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from memfit.errors import InputError
from memfit.memory.sizes import MIB

Setting = Callable[[str], str | None]

PYTHON_MEMORY, OVERHEAD = "spark.executor.pyspark.memory", "spark.executor.memoryOverhead"
# Of the overhead, what the executor's JVM takes outside its heap: classes, compiled code and stacks.
JVM_BYTES = 256 * MIB

_LOCAL = re.compile(r"local(?:\[\s*(\d+|\*)[\d\s,]*\])?")
_LOCAL_CLUSTER = re.compile(r"local-cluster\[\s*(\d+)\s*,\s*(\d+)\s*,\s*\d+\s*\]")
_SIZE = re.compile(r"\s*(\d+)(?:([kmgtp])i?b?|(b))?\s*", re.IGNORECASE)


@dataclass(frozen=True)
class Executors:
    """What the settings say of every executor."""

    count: int | None  # None if the cluster decides
    cores: int | None  # None if an executor takes all its host's
    task_cores: float
    python_bytes: int | None  # for all its Python workers; None if no container limits them
    setting: str  # the one that `python_bytes` comes from
    is_local: bool  # the driver is the only executor

    def slots(self, host_cores: int) -> int:
        return max(1, int((self.cores or host_cores) / self.task_cores))

    def share_bytes(self, host_cores: int, host_bytes: int) -> int:
        """`host_bytes` is what one job would take by default on the executor's host."""
        slots = self.slots(host_cores)
        if self.python_bytes is not None:
            return self.python_bytes // slots
        # Other executors may run on the host's other cores.
        return host_bytes // (slots if self.is_local else max(slots, int(host_cores / self.task_cores)))

    def advice(self, host_cores: int, needed_bytes: int) -> str:
        """How to make each share `needed_bytes`."""
        slots, fewer = self.slots(host_cores), "or run fewer tasks at once by raising spark.task.cpus"
        if self.python_bytes is None:
            return f"the budget is one task's share of what its host has available: give a budget, {fewer}"
        total_bytes = needed_bytes * slots + JVM_BYTES * (self.setting == OVERHEAD)
        return (
            f"the budget comes from {self.setting}, divided among {slots} task slot{'s' * (slots > 1)}: "
            f"set that to {-(-total_bytes // MIB)}m or more, {fewer}"
        )


def describe_executors(setting: Setting) -> Executors:
    master = setting("spark.master") or ""
    count, cores = _number(setting("spark.executor.instances")), _number(setting("spark.executor.cores"))
    in_containers = master == "yarn" or master.startswith("k8s://")
    if local := _LOCAL.fullmatch(master):
        count, cores = 1, None if local[1] == "*" else int(local[1] or 1)
    elif cluster := _LOCAL_CLUSTER.fullmatch(master):
        cores = cores or int(cluster[2])
        count = int(cluster[1]) * (int(cluster[2]) // cores)
    elif in_containers:
        count, cores = count or 2, cores or 1
    python_bytes, name = spark_bytes(setting, PYTHON_MEMORY), PYTHON_MEMORY
    if not python_bytes:
        overhead, name = spark_bytes(setting, OVERHEAD), OVERHEAD
        if overhead is None and in_containers:
            overhead = _default_overhead(setting, master)
        python_bytes = None if overhead is None else max(0, overhead - JVM_BYTES)
    return Executors(count, cores, float(setting("spark.task.cpus") or 1), python_bytes, name, bool(local))


def spark_bytes(setting: Setting, name: str, bare_unit: int = MIB) -> int | None:
    """Spark's units are all binary."""
    if (text := setting(name)) is None:
        return None
    if not (match := _SIZE.fullmatch(text)):
        raise InputError(f"{name} is {text!r}, which is not a size: write it like 512m or 2g")
    unit = (match[2] or match[3] or "").lower()
    return int(match[1]) << 10 * "bkmgtp".index(unit) if unit else int(match[1]) * bare_unit


def _default_overhead(setting: Setting, master: str) -> int:
    factor = setting("spark.executor.memoryOverheadFactor")
    if master != "yarn":
        factor = factor or setting("spark.kubernetes.memoryOverheadFactor")
    heap_bytes = spark_bytes(setting, "spark.executor.memory") or 1024 * MIB
    least_bytes = spark_bytes(setting, "spark.executor.minMemoryOverhead") or 384 * MIB
    return max(int(float(factor or 0.1) * heap_bytes), least_bytes)


def _number(text: str | None) -> int | None:
    return int(text) if text and text.strip().isdecimal() else None
