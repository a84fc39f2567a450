"""How an option is declared, and those that most jobs take.

An option is one field of a frozen dataclass. Its flag, its key in a TOML file and its keyword on Spark all
come from that field. The first line of a class's docstring heads its flags in --help.
"""

import math
import os
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import MISSING, dataclass, field, fields
from numbers import Integral, Real
from typing import Any, Literal, Self, TypeVar

from memfit.errors import InputError, spelled
from memfit.memory.limits import usable_cores

Size = str | int
_Part = TypeVar("_Part", bound="Options")

USUAL_LENGTH = 512  # a refusal advises no --max-length below this


@dataclass(frozen=True)
class ValueType:
    """`check` takes a value and its flag, and gives the value in its one plain form."""

    check: Callable[[Any, str], Any]
    metavar: str = "NAME"
    from_text: Callable[[str], object] = str
    form: Literal["value", "switch", "on or off", "repeated", "joined"] = "value"


@dataclass(frozen=True)
class Declaration:
    type: ValueType
    help: str
    metavar: str
    count: Literal["flag", "one", "some", "any", "none"]  # on a command line: a flag, or so many arguments


def option(default: Any, type: ValueType, help: str, metavar: str = "") -> Any:
    """A field that is a flag. With `MISSING` for a default, it must be given."""
    return field(
        default=default, metadata={"option": Declaration(type, help, metavar or type.metavar, "flag")}
    )


def key_only(default: Any, type: ValueType) -> Any:
    """A field with no flag, which a TOML file or memfit itself sets."""
    return field(default=default, metadata={"option": Declaration(type, "", "", "none")})


def argument(metavar: str, help: str, count: Literal["one", "some", "any"] = "one") -> Any:
    """A field that a command takes by its position."""
    type, default = PATH if count == "one" else AS_GIVEN, () if count == "any" else MISSING
    return field(default=default, metadata={"option": Declaration(type, help, metavar, count)})


@dataclass(frozen=True, kw_only=True)
class Options:
    @classmethod
    def declarations(cls) -> dict[str, Declaration]:
        """Of the options that a command and its function take."""
        return {name: one for name, one in cls.all_declarations().items() if one.count != "none"}

    @classmethod
    def all_declarations(cls) -> dict[str, Declaration]:
        return {one.name: one.metadata["option"] for one in fields(cls) if one.metadata}

    @classmethod
    def parse(cls, given: Mapping[str, object]) -> Self:
        """From what a user gave, by name. None stands for the default, and other names are passed over."""
        values = {}
        for one in fields(cls):
            if (value := given.get(one.name)) is not None:
                values[one.name] = one.metadata["option"].type.check(value, cls._spelled(one.name))
            elif one.default is MISSING:
                raise InputError(f"{one.name} must be given")
        options = cls(**values)
        options.check()
        return options

    @classmethod
    def _spelled(cls, name: str) -> str:
        declared = cls.all_declarations()[name]
        return spelled(name) if declared.count == "flag" else declared.metavar or name

    def check(self) -> None:
        """Refuses options that do not go together. Each class calls its parents' first."""

    def part(self, kind: type[_Part]) -> _Part:
        """Those of these options that `kind` has too."""
        own = vars(self)
        return kind(**{one.name: own[one.name] for one in fields(kind) if one.name in own})


def _text(value: object, flag: str) -> str:
    # Bytes on a command line that are not UTF-8 arrive as lone surrogates.
    if not isinstance(value, str) or re.search("[\ud800-\udfff]", value):
        raise InputError(f"{flag} takes text, not {value!r}")
    return value


def _switch(value: object, flag: str) -> bool:
    if value not in (True, False):
        raise InputError(f"{flag} takes true or false, not {value!r}")
    return bool(value)


def _path(value: object, flag: str) -> str:
    if not isinstance(value, str | os.PathLike):
        raise InputError(f"{flag} takes a path, not {value!r}")
    return os.fsdecode(value)


def _names(names: object, flag: str) -> tuple[str, ...]:
    if isinstance(names, str):
        names = [name.strip() for name in names.split(",") if name.strip()]
    if not (isinstance(names, Collection) and all(isinstance(name, str) for name in names)):
        raise InputError(f"{flag} takes names, not {names!r}")
    return tuple(dict.fromkeys(_text(name, flag) for name in names))


def _device(value: object, flag: str) -> str:
    if not re.fullmatch(r"cpu|cuda(:[0-9]{1,2})?", name := _text(value, flag)):
        raise InputError(f"{flag} {value!r} is not a device: give cpu, cuda or cuda:N")
    return name


def whole_number(least: int = 0, most: float = math.inf, metavar: str = "N") -> ValueType:
    def check(value: object, flag: str) -> int:
        if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < 0:
            raise InputError(f"{flag} takes a whole number that is not negative, not {value!r}")
        if not least <= int(value) <= most:
            span = f"from {least:,} to {most:,}" if most < math.inf else f"of {least:,} or more"
            raise InputError(f"{flag} takes a number {span}, not {value!r}")
        return int(value)

    return ValueType(check, metavar, int)


def real_number(least: float, most: float, span: str, metavar: str) -> ValueType:
    """`span` says the range in words."""

    def check(value: object, flag: str) -> float:
        if not isinstance(value, Real) or isinstance(value, bool) or not least <= float(value) <= most:
            raise InputError(f"{flag} takes a number {span}, not {value!r}")
        return float(value)

    return ValueType(check, metavar, float)


def one_of(*choices: str) -> ValueType:
    def check(value: object, flag: str) -> object:
        if value not in choices:
            raise InputError(f"{flag} {value!r} is not one of {', '.join(choices)}")
        return value

    return ValueType(check)


AS_GIVEN = ValueType(lambda value, flag: value)  # it is checked where it is used
TEXT = ValueType(_text)
PATH = ValueType(_path, "FILE")
SIZE = ValueType(AS_GIVEN.check, "SIZE")  # a share depends on the memory that is there when the job starts
NAMES = ValueType(_names, "A,B")
SWITCH = ValueType(_switch, form="switch")
ON_OR_OFF = ValueType(_switch, form="on or off")
DEVICE = ValueType(_device)


@dataclass(frozen=True, kw_only=True)
class RevisionOptions(Options):
    """model"""

    revision: str | None = option(None, TEXT, "the branch, tag or commit of a hub model (default: main)")
    subfolder: str | None = option(None, TEXT, "the folder inside MODEL that holds the model")


@dataclass(frozen=True, kw_only=True)
class ModelOptions(RevisionOptions):
    """model"""

    model: str = argument("MODEL", "a model or a LoRA adapter: a Hugging Face name, a folder or a URL")


@dataclass(frozen=True, kw_only=True)
class BudgetOptions(Options):
    """memory and speed"""

    budget: Size | None = option(
        None,
        SIZE,
        "the most memory that the command may use, such as 512MiB, 2GB or 40% (default: MEMFIT_BUDGET, or "
        "else 80% of the available memory)",
    )
    threads: int | None = option(
        None, whole_number(1, 1024), "the number of threads (default: the cores that the CPU quota allows)"
    )

    @property
    def thread_count(self) -> int:
        return self.threads or usable_cores()


@dataclass(frozen=True, kw_only=True)
class DeviceOptions(Options):
    """memory and speed"""

    device: str = option("cpu", DEVICE, "cpu, cuda or cuda:N (default: cpu)")
    device_budget: Size | None = option(
        None, SIZE, "the most GPU memory to use (default: 80% of what is free)"
    )

    def check(self) -> None:
        super().check()
        if self.device_budget is not None and self.device == "cpu":
            raise InputError(
                "--device-budget is for a GPU's memory, and the job runs on the CPU: use --budget"
            )


@dataclass(frozen=True, kw_only=True)
class JobOptions(BudgetOptions):
    """reports"""

    dry_run: bool = option(False, SWITCH, "print the plan and what it needs, without running the job")
    receipt: str | None = option(None, PATH, "write the plan, the measured memory and the timings as JSON")
    quiet: bool = option(False, SWITCH, "print no notes and no progress")


@dataclass(frozen=True, kw_only=True)
class WritingOptions(JobOptions):
    """output"""

    output: str = option(MISSING, PATH, "the folder to write", "FOLDER")
    overwrite: bool = option(False, SWITCH, "replace an existing output")

    @property
    def output_name(self) -> str:
        """In the job's summary."""
        return self.output


def advise_shorter(max_length: int, setting: str = "--max-length") -> str:
    """For a plan that does not fit."""
    advice = f"lower {setting}: the plan reserves memory for a text of {max_length:,} tokens"
    return advice if max_length > USUAL_LENGTH else ""
