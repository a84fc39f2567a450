"""Sizes as people write and read them."""

import re
from fractions import Fraction
from numbers import Integral

from memfit.errors import InputError

KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30

_SIZE = re.compile(r"\s*([0-9]{1,20}(?:\.[0-9]{1,20})?|\.[0-9]{1,20})\s*([A-Za-z]*|%)\s*")
_EXAMPLES = "512MiB, 2GiB, 500MB"


def parse_size(size: object, name: str, *, percent_of: int | None = None) -> int:
    """Bytes for `size`. `name` is the option it came from; `percent_of` allows shares such as 40%."""
    if isinstance(size, Integral) and not isinstance(size, bool):
        amount = int(size)
    elif isinstance(size, str) and (match := _SIZE.fullmatch(size)):
        amount = _scale(match[1], match[2], name, percent_of)
    else:
        raise InputError(f"{name} {size!r} is not a size: write it like {_EXAMPLES}")
    if amount <= 0:
        raise InputError(f"{name} {size!r} must be more than zero")
    return amount


def _scale(number: str, unit: str, name: str, percent_of: int | None) -> int:
    if not unit:
        raise InputError(f"{name} {number} has no unit: write {number}MiB or {number}B, whichever you mean")
    if unit == "%" and percent_of is not None:
        if Fraction(number) > 100:
            raise InputError(f"{name} {number}% is more than there is: give at most 100%")
        return int(Fraction(number) * percent_of / 100)
    if unit in ("B", "b"):
        return int(Fraction(number))
    power = "kmgt".find(unit[0].lower()) + 1
    suffix = unit[1:].lower()
    if not power or suffix not in ("", "b", "i", "ib"):
        raise InputError(f"{name} {number}{unit} has an unknown unit: write it like {_EXAMPLES}")
    # A lone small letter is binary, as in Docker, Java and Spark; a capital is decimal, as in Kubernetes.
    binary = suffix.startswith("i") or (not suffix and unit.islower())
    return int(Fraction(number) * (1024 if binary else 1000) ** power)


def format_size(size_bytes: int) -> str:
    """A size for people to read, such as `412 MiB`."""
    if size_bytes >= 10 * GIB:
        return f"{size_bytes / GIB:,.1f} GiB"
    if size_bytes >= 10 * MIB or (size_bytes and size_bytes % MIB == 0):
        return f"{size_bytes / MIB:.0f} MiB"
    if size_bytes >= MIB:
        return f"{size_bytes / MIB:.1f} MiB"
    return f"{size_bytes / KIB:.0f} KiB" if size_bytes >= KIB else f"{size_bytes} B"


def round_up(size_bytes: int, step_bytes: int = MIB) -> int:
    return -(-size_bytes // step_bytes) * step_bytes
