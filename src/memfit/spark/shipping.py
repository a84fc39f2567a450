"""How executors come by a model: from the hub, from their own disks, or in an archive that Spark sends."""

import hashlib
import os
import re
import tempfile
import threading
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlparse

from py4j.protocol import Py4JJavaError
from pyspark import SparkFiles
from pyspark.sql import SparkSession

from memfit.errors import InputError, MemfitError
from memfit.models.adapter import PACKED_BASE, base_elsewhere
from memfit.models.checkpoints import is_needed_pickle
from memfit.models.hub import is_hub_name
from memfit.models.watch import changed
from memfit.spark.session import executors_of

_ON_EVERY_HOST = "local:"  # as in spark-submit
_URL = re.compile(r"\w[\w+.-]+:/")
_NEVER_READ = (".bin", ".ckpt", ".gguf", ".h5", ".msgpack", ".onnx", ".ot", ".pt", ".pth")

_sending = threading.Lock()  # a CrossValidator works in threads


@dataclass(frozen=True)
class Address:
    name: str
    shipped: bool = False  # the name is of a path among Spark's files

    def resolve(self) -> str:
        """What this process should open."""
        return SparkFiles.get(self.name) if self.shipped else self.name


def is_url(path: str) -> bool:
    return bool(_URL.match(path)) and not path.startswith("file:")


def local_path(path: str) -> Path:
    return Path(unquote(urlparse(path).path) if path.startswith("file:") else path).expanduser().absolute()


def address_of(
    spark: SparkSession, model: object, private: bool = False, subfolder: str | None = None
) -> Address:
    """With `private`, the model is copied even where it could be read in place."""
    if not isinstance(model, str | os.PathLike) or not (name := os.fsdecode(model)):
        raise InputError(f"the model must be a Hugging Face name or a path, not {model!r}")
    if name.startswith(_ON_EVERY_HOST):
        return Address("/" + name.removeprefix(_ON_EVERY_HOST).lstrip("/"))
    if is_url(name):
        return _send_remote(spark, name)
    path = local_path(name)
    if not path.exists():
        if isinstance(model, str) and is_hub_name(name):
            return Address(name)
        raise InputError(
            f"{name} is neither a Hugging Face name nor a path on the driver: for a path that only the "
            f"executors have, write {_ON_EVERY_HOST}{path}"
        )
    if _is_sparks(path):
        return Address(os.path.relpath(path, SparkFiles.getRootDirectory()), shipped=True)
    if executors_of(spark).is_local and not private:
        return Address(str(path))
    return _send(spark, path, stamp(path, subfolder), subfolder)


def stamp(path: Path, subfolder: str | None = None) -> str:
    """Changes when a file of the model does."""
    found = ((str(file), file.stat()) for file, _ in _members(path, subfolder))
    return _digest([(name, one.st_size, one.st_mtime_ns, one.st_ctime_ns) for name, one in found])


def copy_folder(spark: SparkSession, source: str, target: str) -> None:
    """Between any of Hadoop's file systems, through the driver's JVM and in constant memory."""
    try:
        (from_system, from_path), (to_system, to_path) = _hadoop(spark, source), _hadoop(spark, target)
        _jvm(spark).org.apache.hadoop.fs.FileUtil.copy(
            from_system, from_path, to_system, to_path, False, to_system.getConf()
        )
    except Py4JJavaError as error:
        raise MemfitError(f"cannot copy {source} to {target}: {error.java_exception.getMessage()}") from None


def qualified(spark: SparkSession, path: str) -> str:
    """The URL that Spark takes a path for: one with no scheme is on the default file system."""
    system, found = _hadoop(spark, path)
    url = system.makeQualified(found)
    return str(url.toUri().toString() if url.toUri().getScheme() == "file" else url.toString())


def _send_remote(spark: SparkSession, url: str) -> Address:
    try:
        system, path = _hadoop(spark, url)
        listing, facts = system.listFiles(path, True), []
        while listing.hasNext():
            status = listing.next()
            facts.append((status.getPath().toString(), status.getLen(), status.getModificationTime()))
    except Py4JJavaError as error:
        raise InputError(f"cannot read {url}: {error.java_exception.getMessage()}") from None
    digest, name = _digest(sorted(facts)), path.getName()
    if os.path.exists((sent := _address(digest, name)).resolve()):
        return sent
    with tempfile.TemporaryDirectory(dir=scratch_folder()) as folder:
        copy_folder(spark, url, f"file:{folder}/{name}")
        for file in _files(Path(folder, name)):  # a job that resumes knows its model by these dates
            os.utime(file, (max(fact[2] for fact in facts) / 1000,) * 2)
        return _send(spark, Path(folder, name), digest)


def _send(spark: SparkSession, path: Path, digest: str, subfolder: str | None = None) -> Address:
    """Spark unpacks an archive on every executor, and on the driver."""
    address = _address(digest, path.name)
    with _sending:
        if not os.path.exists(address.resolve()):
            archive = scratch_folder() / f"{Path(address.name).parent}.zip"
            before = stamp(path, subfolder)
            try:
                with zipfile.ZipFile(archive, "w", strict_timestamps=False) as members:
                    for file, name in _members(path, subfolder):
                        members.write(file, name)
                    if not members.namelist():
                        raise InputError(f"{path} holds no model: name a folder with weights in it")
            except OSError as error:
                raise MemfitError(f"cannot pack {path} for the executors: {error}") from None
            if stamp(path, subfolder) != before:
                raise changed(path)
            spark.sparkContext.addArchive(f"{archive.as_uri()}#{archive.stem}")
    return address


def _address(digest: str, name: str) -> Address:
    return Address(f"memfit-{digest}/{name}", shipped=True)


def _digest(facts: object) -> str:
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:16]


def _members(path: Path, subfolder: str | None) -> Iterator[tuple[Path, Path]]:
    """Each file to send, with its name in the archive. An adapter's base goes along if it is a folder."""
    yield from ((file, file.relative_to(path.parent)) for file in _files(path))
    if base := base_elsewhere(path / (subfolder or "")):
        packed = Path(path.name, subfolder or "", PACKED_BASE)
        yield from ((file, packed / file.relative_to(base)) for file in _files(base))


def _files(path: Path) -> Iterator[Path]:
    if path.is_file():
        yield path
    for folder, folders, names in os.walk(path):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        found = (Path(folder, name) for name in sorted(names) if not name.startswith("."))
        read = (file for file in found if file.suffix not in _NEVER_READ or is_needed_pickle(file))
        yield from filter(Path.is_file, read)


def _is_sparks(path: Path) -> bool:
    return path.parent.parent == Path(SparkFiles.getRootDirectory()) and path.parent.name.startswith(
        "memfit-"
    )


def scratch_folder() -> Path:
    """Spark deletes it with the application."""
    folder = Path(SparkFiles.getRootDirectory(), ".memfit")
    folder.mkdir(exist_ok=True)
    return folder


def _jvm(spark: SparkSession) -> Any:
    return spark.sparkContext._jvm


def _hadoop(spark: SparkSession, name: str) -> tuple[Any, Any]:
    jvm = _jvm(spark)
    path = jvm.org.apache.hadoop.fs.Path(f"file:{local_path(name)}" if name.startswith("file:") else name)
    return path.getFileSystem(spark._jsparkSession.sessionState().newHadoopConf()), path
