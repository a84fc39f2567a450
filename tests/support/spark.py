"""A real Spark on loopback, whose executors are processes of their own; and a look at them from outside."""

import os
import shutil
import sys
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

# A JVM that lives for a minute gains nothing from its second compiler, or from checking Spark's classes.
QUICK_JVM = (
    "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC -XX:-UsePerfData "
    "-XX:+UnlockDiagnosticVMOptions -XX:-BytecodeVerificationRemote"
)


def why_no_spark():
    if find_spec("pyspark") is None:
        return 'Spark is not tested: PySpark is not installed (pip install "memfit[spark]")'
    if not (shutil.which("java") or Path(os.environ.get("JAVA_HOME", ""), "bin/java").is_file()):
        return (
            "Spark is not tested: it needs Java 17 or later, and there is no `java` on PATH or in JAVA_HOME"
        )
    return None


@contextmanager
def session(home, master, settings=(), jvm=QUICK_JVM):
    """All that Spark writes goes under `home`."""
    import pyspark
    from pyspark.sql import SparkSession

    jars = Path(pyspark.__file__).parent / "jars"
    (home / "tmp").mkdir(parents=True)
    (home / "jars").symlink_to(jars)
    (home / "bin").symlink_to(jars.with_name("bin"))
    environment = {
        "SPARK_HOME": str(home),
        "SPARK_LOCAL_IP": "127.0.0.1",
        "SPARK_LOCAL_HOSTNAME": "127.0.0.1",
        "SPARK_LOCAL_DIRS": str(home / "tmp"),
        "SPARK_SCALA_VERSION": next(jars.glob("spark-core_*")).name.split("_")[1].partition("-")[0],
        "PYSPARK_PYTHON": sys.executable,
    }
    usual = {
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.driver.host": "127.0.0.1",
        "spark.driver.extraJavaOptions": jvm,
        "spark.executor.extraJavaOptions": jvm,
        "spark.executor.memory": "512m",
        "spark.sql.shuffle.partitions": "2",
        "spark.sql.warehouse.dir": str(home / "warehouse"),
    }
    with mock.patch.dict(os.environ, environment):
        spark = SparkSession.builder.master(master).config(map=usual | dict(settings)).getOrCreate()
    gateway = spark.sparkContext._gateway
    try:
        yield spark
    finally:
        spark.stop()
        gateway.shutdown()
        gateway.proc.stdin.close()  # which tells the driver's JVM to end
        gateway.proc.wait()
        pyspark.SparkContext._gateway = pyspark.SparkContext._jvm = None


def driver_jvm(spark):
    return spark.sparkContext._gateway.proc.pid


def family(pid):
    """Each descendant, with its parent and its command."""
    children = {}
    for entry in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            parent = int((entry / "stat").read_text().rpartition(")")[2].split()[1])
            children.setdefault(parent, []).append(int(entry.name))
    parents, found = [pid], {}
    for parent in parents:
        for child in children.get(parent, ()):
            with suppress(OSError):
                found[child] = parent, Path(f"/proc/{child}/cmdline").read_text(errors="replace").split("\0")
                parents.append(child)
    return found


def python_workers(spark):
    """Those that an executor's daemon has forked."""
    found = family(driver_jvm(spark))
    daemons = {pid for pid, (_, command) in found.items() if "pyspark.daemon" in command}
    return sorted(pid for pid in daemons if found[pid][0] in daemons)


def status_bytes(pid, name="VmHWM"):
    """By default the kernel's count of the process's peak; 0 if it has gone."""
    with suppress(OSError):
        lines = Path(f"/proc/{pid}/status").read_text().splitlines()
        return next((int(line.split()[1]) * 1024 for line in lines if line.startswith(name)), 0)
    return 0


def executor_logs(home):
    return "".join(path.read_text(errors="replace") for path in sorted(home.glob("work/*/*/stderr")))
