"""What `from_pretrained` will make of a checkpoint, from the names and dtypes in its files' headers."""

import math
import mmap
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from copy import deepcopy
from dataclasses import replace
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import Chunk, WeightConverter, rename_source_key

from memfit.memory.meter import process_bytes
from memfit.memory.sizes import KIB
from memfit.models.checkpoints import is_pickled
from memfit.models.weights import Stored, Weights
from memfit.runtime.torch.tracing.checkpoint import (
    LARGEST_SPAN,
    SMALLEST_SPAN,
    STORED_AS,
    Checkpoint,
    TensorOrigin,
    stored_bytes,
)
from memfit.runtime.torch.tracing.configs import build_empty
from memfit.runtime.torch.tracing.job import TorchJob

# Each stored tensor's dtype, shape and file, and what it shares its values with: see `TensorShape`.
Headers = Mapping[str, tuple[str, Sequence[int], str, str]]

_FEWEST_SAMPLES, _MOST_SAMPLES = 48, 256
_SAMPLE_BYTES = 4 * KIB


def worst_checkpoint(config: Any, job: TorchJob, headers: Headers | None) -> Checkpoint:
    """The most that it can cost, whatever its values are; with no headers, whatever it holds.

    Tensors that the config ties count apart if both are stored: only the later versions of transformers
    tie them, and only if every value is equal.
    """
    model = _build(config, job)
    return _assume(model, None, untied=True) if headers is None else _match(model, headers, lambda *_: False)


def likely_checkpoint(config: Any, job: TorchJob, headers: Headers, paths: Sequence[Path]) -> Checkpoint:
    """If the files are on this machine, with what samples of them show."""
    if not paths:
        return worst_checkpoint(config, job, headers)
    with closing(Weights(paths)) as weights:
        spans, is_mapped = _sample_spans(weights), not is_read_whole(weights.largest())
        found = _match(_build(config, job), headers, partial(_look_equal, weights))
        return replace(found, spans=spans, is_mapped=is_mapped)


def is_read_whole(stored: Stored) -> bool:
    """`transformers` maps safetensors and zipped pickles, and reads all of a pickle of the older form."""
    return is_pickled(stored.file.name) and os.pread(stored.file.fileno(), 2, 0) != b"PK"


def described_checkpoint(config: Any, job: TorchJob, *, untied: bool) -> Checkpoint:
    """One that has the config's dtype. Configs are often wrong about ties, T5's on purpose."""
    dtype = STORED_AS.get(str(config.dtype).removeprefix("torch."), "F32")
    return _assume(_build(config, job), dtype, untied)


def _build(config: Any, job: TorchJob) -> Any:
    return build_empty(deepcopy(config), job.task, job.dtype)


def _copies(rule: Any) -> bool:
    """Rows that are only split off stay where they are."""
    return not all(isinstance(step, Chunk) and step.dim == 0 for step in rule.operations)


def _assume(model: Any, dtype: str | None, untied: bool) -> Checkpoint:
    rules = (rule for rule in get_model_conversion_mapping(model) if isinstance(rule, WeightConverter))
    saving = [rule.reverse_transform() for rule in rules if _copies(rule)]
    ties = model.all_tied_weights_keys if untied else {}
    compared = {*ties, *ties.values()}
    sources = {
        name: TensorOrigin(
            dtype if tensor.is_floating_point() else "I64",
            rearranged=any(rule.rename_source_key(name)[1] for rule in saving),
            compared=name in compared,
        )
        for name, tensor in model.state_dict().items()
    }
    # An unknown file may begin and end with the tensors of some other head.
    return Checkpoint(sources, frozenset(ties), [] if dtype else [("", LARGEST_SPAN)] * 2)


def destinations(model: Any, headers: Headers) -> list[tuple[str, str, bool]]:
    """Each stored name that is loaded, the model's name for it, and whether it is rearranged on the way.

    A pickle has a tied tensor under each of its names, where safetensors has it under one. One is loaded.
    """
    found, ties = list(_renamed(model, headers)), model.all_tied_weights_keys
    first: dict[tuple[str, str, str], str] = {}
    repeated = set()
    for stored, name, _ in sorted(found, key=lambda one: one[1] in ties):
        _, _, file, shared = headers[stored]
        if shared and first.setdefault((ties.get(name, name), file, shared), stored) != stored:
            repeated.add(stored)
    return [one for one in found if one[0] not in repeated]


def _renamed(model: Any, headers: Headers) -> Iterator[tuple[str, str, bool]]:
    rules, state, prefix = get_model_conversion_mapping(model), model.state_dict(), model.base_model_prefix
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    renamings = [rule for rule in rules if not isinstance(rule, WeightConverter)]
    by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    for stored in headers:
        name, pattern = rename_source_key(stored, renamings, converters, prefix, state)
        if name not in state and stored in state:
            name, pattern = stored, None
        if name in state and pattern is None:
            yield stored, name, False
        elif name in state:
            rule = by_pattern[pattern]
            for target in rule.target_patterns:
                yield stored, name.replace(rule.target_patterns[0], target), _copies(rule)


def _match(model: Any, headers: Headers, are_equal: Callable[[str, str], bool]) -> Checkpoint:
    sources: dict[str, TensorOrigin] = {}
    stored_names: dict[str, str] = {}
    loaded, untied = set(), set()
    for stored, name, rearranged in destinations(model, headers):
        dtype, _, file, _ = headers[stored]
        sources[name], stored_names[name] = TensorOrigin(dtype, file, rearranged), stored
        loaded.add(stored)
    ties = defaultdict(list)
    for target, origin in model.all_tied_weights_keys.items():
        ties[origin].append(target)
    for origin, targets in ties.items():
        if not (present := [name for name in (origin, *targets) if name in sources]):
            continue
        # Those that are not stored share the first that is.
        first, *others = present
        apart = {name for name in others if not are_equal(stored_names[first], stored_names[name])}
        shared = replace(sources[first], compared=bool(others), copies=len(present) - len(apart))
        for name in (origin, *targets):
            sources[name] = replace(sources[name], compared=True) if name in apart else shared
        untied |= apart
    return Checkpoint(sources, frozenset(untied), list(_unused_runs(headers, loaded)))


def _unused_runs(headers: Headers, loaded: set[str]) -> Iterator[tuple[str, int]]:
    # safetensors lays a file out by dtype, and then by name. A pickle is in about the order of its names.
    shared = {tuple(headers[name][2:]) for name in loaded if headers[name][3]}
    names = [name for name in headers if name in loaded or tuple(headers[name][2:]) not in shared]
    if not any(is_pickled(headers[name][2]) for name in names):
        names.sort(key=lambda name: (headers[name][2], headers[name][0], name))
    for (file, is_loaded), run in groupby(names, lambda name: (headers[name][2], name in loaded)):
        if not is_loaded:
            yield file, sum(stored_bytes(headers[name][0], math.prod(headers[name][1])) for name in run)


def _places(size_bytes: int, count: int) -> list[int]:
    return [(2 * at + 1) * size_bytes // (2 * count) for at in range(count)]


def _look_equal(weights: Weights, name: str, other_name: str) -> bool:
    one, other = weights.stored(name), weights.stored(other_name)
    if one is None or other is None or (one.dtype, one.shape) != (other.dtype, other.shape):
        return False
    for place in _places(one.size_bytes, _FEWEST_SAMPLES):
        length = min(_SAMPLE_BYTES, one.size_bytes - place)
        if len({os.pread(each.file.fileno(), length, each.offset + place) for each in (one, other)}) > 1:
            return False
    return True


def _sample_spans(weights: Weights) -> list[int]:
    largest = weights.largest()
    size_bytes = min(largest.size_bytes, os.fstat(largest.file.fileno()).st_size - largest.offset)
    # One in each large piece if possible: the cache keeps what we touch, so a few would mislead.
    count = min(max(largest.size_bytes // LARGEST_SPAN, _FEWEST_SAMPLES), _MOST_SAMPLES)
    with mmap.mmap(largest.file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
        return [_span(mapped, largest.offset + place) for place in _places(size_bytes, count)]


def _span(mapped: mmap.mmap, place: int) -> int:
    before = process_bytes("RssFile")
    mapped[place]
    grown = process_bytes("RssFile") - before
    mapped.madvise(mmap.MADV_DONTNEED)
    return min(max(grown, SMALLEST_SPAN), LARGEST_SPAN)
