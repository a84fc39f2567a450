"""The folder that training writes, and the checkpoints beside it.

It is an output like any other: the log is its spool, and the loop's progress is its tally. The weights that
the progress names lie in `.NAME.memfit/work/`, and are written before it is.
"""

import json
import os
import re
import shutil
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from pathlib import Path

from memfit.errors import InputError
from memfit.job.atomic import sync
from memfit.job.output.durable import DurableOutput
from memfit.job.output.packaging import Json, Packaging
from memfit.job.output.place import Place
from memfit.job.output.state import Progress, State, remove
from memfit.models import classifier, tagger
from memfit.models.folder import TOKENIZER_FILES
from memfit.models.weights import Weights
from memfit.train.options import ADAPTER, SUMMARY

LOG, CURVE = "log.jsonl", "curve.png"
_OWN = {
    LOG,
    SUMMARY,
    CURVE,
    ADAPTER,
    "model.safetensors",
    tagger.SETTINGS,
    tagger.WEIGHTS,
    *classifier.ENTRIES,
}
_WORK = "work"
_SUMMARY_START = re.compile(rb'\{\s "version": \d+,\s "model": ".*",\s "method": "(frozen|finetune|lora)",')


class _Folder(Packaging):
    is_folder = True
    fill: Callable[[Path], None]

    def stage(self, spool: Path, staged: Path, rows: int) -> Path:
        remove(staged)
        staged.mkdir()
        shutil.copyfile(spool, staged / LOG)
        self.fill(staged)
        for path in (*staged.rglob("*"), staged):
            sync(path)
        return staged


class _Place(Place):
    def owns(self, entry: Path) -> bool:
        """Other people's files have the same names, but not our summary of training beside them."""
        if entry.name not in (*_OWN, *TOKENIZER_FILES) or not (self.path / SUMMARY).is_file():
            return False
        with open(self.path / SUMMARY, "rb") as summary:
            return bool(_SUMMARY_START.match(summary.read(1 << 16)))


class _State(State):
    def progress(self) -> Progress | None:
        """A checkpoint counts only while the files that it names are there, and whole."""
        if saved := super().progress():
            try:
                Weights(self.files_of(saved)).close()
            except (FileNotFoundError, InputError):
                return None
        return saved

    def files_of(self, progress: Progress) -> list[Path]:
        return [self.folder / _WORK / name for name in progress.tally.get("files", ())]

    def discard(self, *keep: str) -> None:
        super().discard(*keep, *[_WORK] * ("progress" in keep))


class ModelOutput(DurableOutput):
    def __init__(self, target: str) -> None:
        self._folder = _Folder()
        super().__init__(target, self._folder, _Place)
        self._state = _State(self._place.path)
        self.work, self.log_path = self._state.folder / _WORK, self._state.rows
        self._files: list[str] = []

    @property
    def resumes(self) -> bool:
        return self._identity is not None

    def earlier_summary(self) -> Json:
        summary: Json = json.loads(self._place.read(SUMMARY))
        return summary

    def writing(self) -> AbstractContextManager[None]:
        """Explains a full disk."""
        return self._writing()

    def log(self, record: Json) -> None:
        with self._writing():
            self._spool.append(json.dumps(record, ensure_ascii=False).encode() + b"\n")
            self._spool.commit()

    def commit(self, rows: int, progress: Json, files: Collection[str]) -> None:
        """`files` are those in `work` that the progress names; the others go."""
        self._rows, self._files = rows, [name for name in files if (self.work / name).is_file()]
        with self._writing():
            self._commit(progress)
            for name in set(os.listdir(self.work)).difference(files):
                remove(self.work / name)

    def _holds_rows(self) -> bool:
        return False  # no model is made from an empty input, so none needs guarding from one

    def _commit(self, tally: Json) -> None:
        super()._commit(tally | {"files": self._files})

    def publish(self, progress: Json, fill: Callable[[Path], None]) -> None:
        self._folder.fill, self._files = fill, [path.name for path in self.work.glob("*.safetensors")]
        self.finish(progress)
