"""What a job costs, as numbers."""

from collections.abc import Mapping
from dataclasses import dataclass, field

Parts = Mapping[str, int]  # bytes, by a name that a user would understand


@dataclass(frozen=True)
class Footprint:
    """Memory held from start to end, and the phases that take turns on top of it."""

    held: Parts
    phases: Mapping[str, Parts] = field(default_factory=dict)

    def during(self, phase: str) -> int:
        return sum(self.held.values()) + sum(self.phases[phase].values())

    @property
    def peak_parts(self) -> dict[str, int]:
        """What the peak is made of, largest part first."""
        tallest: Parts = max(self.phases.values(), key=lambda parts: sum(parts.values()), default={})
        parts = dict(self.held)
        for name, size in tallest.items():
            parts[name] = parts.get(name, 0) + size
        return {name: size for name, size in sorted(parts.items(), key=lambda part: -part[1]) if size}

    @property
    def peak_bytes(self) -> int:
        return max(map(self.during, self.phases), default=sum(self.held.values()))
