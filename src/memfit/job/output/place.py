"""Where an output goes: whether it may go there, and what stands there now."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Final

from memfit.errors import InputError

# Parts carry memfit's name so that they are never mistaken for those of Spark or pyarrow.
PART_NAME: Final = "part-{:06d}-memfit.parquet"
PART: Final = re.compile(r"part-\d+-memfit\.parquet")


class Place:
    def __init__(self, target: str, is_folder: bool) -> None:
        self.name = target
        self.is_folder = is_folder
        self.path = Path(os.path.realpath(target))  # a link stays, and what it names is replaced
        if not self.path.name:
            raise InputError(f"cannot write to {target}: name a folder inside it")
        self.rejected = self.path.with_name(self.path.name + ".rejected")

    @property
    def nearest_folder(self) -> Path:
        return next(parent for parent in self.path.parents if os.path.isdir(parent))

    def stamp(self, path: Path | None = None) -> Any:
        """JSON that changes when the file or folder does, and survives a rename; None if there is nothing."""
        path = path or self.path
        try:
            if path.is_dir():
                entries = sorted(entry for entry in path.iterdir() if not self.overlooks(entry))
                return [[entry.name, self.stamp(entry)] for entry in entries] or None
            status = path.stat()
        except (FileNotFoundError, NotADirectoryError):
            return None
        return [status.st_size, status.st_mtime_ns]

    def read(self, name: str) -> bytes:
        """A small file of the folder that stands there."""
        return (self.path / name).read_bytes()

    def overlooks(self, entry: Path) -> bool:
        """Whether a reader of the output folder leaves this in it, and would not miss it."""
        return False

    def owns(self, entry: Path) -> bool:
        """Whether memfit wrote this entry of the output folder."""
        return bool(PART.fullmatch(entry.name)) and entry.is_file()

    def refuse_unusable(self) -> None:
        path, name = self.path, self.name
        above = next(parent for parent in path.parents if os.path.lexists(parent))
        if not above.is_dir():
            raise InputError(f"cannot write {name}: {above} is not a folder")
        if self.is_folder and path.is_dir() and (os.path.ismount(path) or path.samefile(".")):
            raise InputError(
                f"{name} is a mount point or the current folder, which cannot be replaced in one step: "
                f"name a new folder inside it, such as {os.path.join(name, 'results', '')}"
            )
        if not os.access(above, os.W_OK | os.X_OK):
            raise InputError(f"cannot write {name}: no permission to write in {above}")
        if self.rejected.is_dir():
            raise InputError(f"{self.rejected} is a folder, and rejected rows go there: name another output")
        if not path.exists():
            return
        if not (path.is_dir() if self.is_folder else path.is_file()):
            kind = "folder" if self.is_folder else "plain file"
            raise InputError(f"{name} exists and is not a {kind}: name another output")
        if self.is_folder:
            for entry in sorted(path.iterdir()):
                if not (self.owns(entry) or self.overlooks(entry)):
                    raise InputError(
                        f"{name} holds {entry.name}, which memfit did not write, so not even --overwrite "
                        "replaces it: name a new or empty folder"
                    )

    def refuse_inputs(self, inputs: Iterable[Path], is_part: bool) -> None:
        is_new = not (os.path.exists(self.path) or os.path.exists(self.rejected))
        for given in inputs:
            if is_new and not os.path.isdir(given):  # a file cannot be, or lie in, what is not there
                continue
            real = Path(os.path.realpath(given))
            if any(real == ours or _same_file(real, ours) for ours in (self.path, self.rejected)):
                raise InputError(f"writing {self.name} would replace the input {given}: name another output")
            if self.path in real.parents:
                raise InputError(f"{self.name} holds the input {given}: name another output")
            if is_part and real in self.path.parents:
                raise InputError(
                    f"{self.name} is inside the input folder {given}, and would be read as part of it "
                    "next time: name an output outside it"
                )


def _same_file(a: Path, b: Path) -> bool:
    try:
        return a.samefile(b)
    except OSError:
        return False
