"""What a job's results depend on besides their texts, as its output records it for a later --reuse."""

import json
from collections.abc import Mapping
from functools import cached_property
from typing import Any, Final

from memfit.errors import InputError
from memfit.job.options import BudgetOptions, DeviceOptions, ModelOptions
from memfit.job.output.packaging import Json
from memfit.models.folder import ModelFolder
from memfit.models.repository import Repository
from memfit.predict.options import LoadOptions, PredictOptions
from memfit.predict.tasks.task import Task
from memfit.tables.columns import find_fields
from memfit.tables.fields import clean
from memfit.tables.kinds import STRING
from memfit.tables.origin import VERSION
from memfit.tables.rows import ReadOptions, Row

# Every other option of a task may change its results, also one that is added later.
_ONLY_SPEED: Final = {
    *BudgetOptions.declarations(),
    *DeviceOptions.declarations(),
    *ModelOptions.declarations(),
}


class Origin:
    """Make it once the job is planned, when the model's files have all been looked at."""

    def __init__(self, task: Task, options: PredictOptions, result_column: str) -> None:
        self._task, self._options, self._result_column = task, options, result_column
        self._model, self._rules = task.model.folder.identity(with_files=True), sorted(task.model.rules)

    @cached_property
    def recipe(self) -> Json:
        """Two jobs that agree in this give the same result for the same text."""
        task, options, folder = self._task, self._options, self._task.model.folder
        model = _by_content(folder, self._model)
        if folder.base:  # of an adapter
            model = model | {"base": _by_content(folder.base, self._model["base"])}
        given = {
            name: getattr(options, name) for name in LoadOptions.declarations() if name not in _ONLY_SPEED
        }
        given |= {"task": task.name, "max_length": task.max_length}
        if options.chunk:
            given |= {"chunk": options.chunk, "stride": options.stride or 0, "max_length": None}
        given = {name: value for name, value in given.items() if value is not None}
        recipe: Json = json.loads(json.dumps({"model": model, "rules": self._rules, "options": given}))
        return recipe

    def record(self, holds_texts: bool) -> Json:
        if not holds_texts:  # nothing could be reused, so the weights are not read again
            return {"version": VERSION}
        return {"version": VERSION, "result": self._result_column, "recipe": self.recipe}


def _by_content(files: ModelFolder | Repository, identity: Json) -> Json:
    """With no dates: a copy of a model is the same model, and one that differs in a single weight is not."""
    checksums = {} if files.hub else files.checksums()
    return {name: checksums.get(name, facts) for name, facts in identity.items()}


class TextCheck:
    """A later job finds a result by the text beside it, so that must be the very text that was run."""

    def __init__(self, reading: ReadOptions, typed_columns: Mapping[str, Any] | None) -> None:
        self._reading, self._typed_columns = reading, typed_columns
        self._names: tuple[str, ...] | None = None
        self._columns: dict[str, str] | None = None

    def holds_text(self, row: Row) -> bool:
        cells = row.cells
        if (names := tuple(cells)) != self._names:
            try:
                self._names, self._columns = names, find_fields(self._reading.wanted, names, row.place)
            except InputError:
                return False
        if not self._columns:
            return False
        fields = {role: cells[name] for role, name in self._columns.items()}
        if fields == row.fields:
            return True
        # A typed column may respell what is not a string: 1.10 as 1.1.
        typed = self._typed_columns
        if typed and any(
            not isinstance(cells[name], str) and typed.get(name) != STRING for name in self._columns.values()
        ):
            return False
        read_back = clean(Row(row.file, row.line, row.unit, fields, {}, 0), self._reading, 1 << 62)
        return isinstance(read_back, Row) and read_back.fields == row.fields
