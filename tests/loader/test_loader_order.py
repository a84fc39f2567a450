"""The order of rows: shuffling, ranks and resuming."""

import itertools
import json
import random
import shutil

import numpy as np
import pyarrow as pa
import pytest

from memfit import DoesNotFit, InputError, Loader
from memfit.loader import order
from support.folders import token_table, write_folder

ROWS = 250
COLUMNS = ["input_ids", "example_id"]
SIZES = [{"batch_size": 16}, {"max_tokens": 300}]


@pytest.fixture(autouse=True)
def small_windows(monkeypatch):
    monkeypatch.setattr(order, "WINDOW_BYTES", 40_000)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_folder(tmp_path_factory.mktemp("order") / "data", token_table(ROWS))


def ids(batches):
    return [batch["example_id"].tolist() for batch in batches]


def test_each_row_is_seen_once_across_ranks_that_take_equal_steps(tmp_path):
    rng, shared = random.Random(0), 0
    for case in range(60):
        rows, ranks = rng.choice([rng.randint(1, 30), rng.randint(30, 300)]), rng.randint(1, 5)
        size = rng.choice(
            [{"batch_size": rng.choice([1, 2, 3, 8, 100])}, {"max_tokens": rng.randint(40, 400)}]
        )
        options = {**size, "shuffle": rng.random() < 0.7, "drop_last": rng.random() < 0.3, "columns": COLUMNS}
        folder = write_folder(tmp_path / str(case), token_table(rows, seed=case), rng.randint(5, 90))
        try:
            loaders = [Loader(folder, rank=rank, world_size=ranks, **options) for rank in range(ranks)]
        except InputError:
            fewest = (
                -(-rows // size["batch_size"]) if "batch_size" in size else len(Loader(folder, **options))
            )
            assert not options["drop_last"] and -(-fewest // ranks) * ranks > rows
            continue
        epochs = list(map(list, loaders))
        assert len({*map(len, loaders), *map(len, epochs)}) == 1
        batches = list(itertools.chain(*epochs))
        seen = list(itertools.chain(*ids(batches)))
        assert len(seen) == len(set(seen))
        assert options["shuffle"] or seen == sorted(seen)
        for batch in batches:
            assert 0 < len(batch["input_ids"]) <= size.get("batch_size", rows)
            assert batch["input_ids"].numel() <= size.get("max_tokens", 10**6)
        if not options["drop_last"]:
            assert len(seen) == rows
            shared += ranks > 1
        elif "batch_size" in size:
            assert (
                len(seen) == len(batches) * size["batch_size"] == rows - rows % (ranks * size["batch_size"])
            )
        else:
            assert 0 <= len(Loader(folder, **options)) - len(batches) < ranks
    assert shared > 15


def test_a_rank_one_row_short_halves_its_last_batch(tmp_path):
    folder = write_folder(tmp_path / "data", token_table(33))
    loaders = [Loader(folder, 8, rank=rank, world_size=2, columns=COLUMNS) for rank in range(2)]
    assert [list(map(len, ids(loader))) for loader in loaders] == [[8, 4, 4], [8, 8, 1]]


@pytest.mark.parametrize("size", SIZES)
def test_the_order_depends_on_seed_and_epoch_and_not_on_budget_cut_or_columns(folder, tmp_path, size):
    def epoch(source=folder, number=0, columns=COLUMNS, **options):
        loader = Loader(source, columns=columns, **size, **options)
        loader.set_epoch(number)
        return ids(loader)

    with pytest.raises(DoesNotFit, match="raise budget to") as refusal:
        epoch(budget="1MiB")
    recut = write_folder(tmp_path / "recut", token_table(ROWS), chunk_rows=7, files=4)
    assert epoch() == epoch(budget=refusal.value.smallest_budget_bytes) == epoch(recut)
    assert epoch() == epoch(columns=[*COLUMNS, "labels"])
    assert len({str(each) for each in (epoch(), epoch(seed=1), epoch(seed=-1), epoch(number=1))}) == 4


def test_the_order_is_the_one_that_saved_states_refer_to():
    plan = order.EpochOrder(order.Blocks(10**10, 3000, 256), True, seed=0, epoch=0)
    assert (plan.ranges(5)[0][:2].tolist(), plan.rows(5, 6).tolist()) == (
        [8125000, 72421875],
        [3, 4, 0, 2, 5, 1],
    )


def test_batches_of_sorted_rows_are_as_mixed_as_a_full_shuffles(tmp_path, monkeypatch):
    monkeypatch.setattr(order, "WINDOW_BYTES", 1 << 19)
    labels = np.arange(40_000) // 2000
    loader = Loader(write_folder(tmp_path / "data", pa.table({"label": labels}), 1000), 32)
    assert loader.receipt().plan["windows"] > 20
    ours = np.mean([len(batch["labels"].unique()) for batch in loader])
    full = np.mean(
        [len(set(batch)) for batch in np.random.default_rng(0).permutation(labels).reshape(-1, 32)]
    )
    assert ours >= 0.98 * full


def test_a_row_is_as_likely_in_any_part_of_an_epoch():
    blocks, places = order.Blocks(6000, 6, 10), np.zeros((6, 6), int)
    for epoch in range(1200):
        plan = order.EpochOrder(blocks, True, 0, epoch)
        starts = np.array([plan.ranges(window)[0] for window in range(6)])
        places[np.argwhere(starts == 0)[0, 0], np.argwhere(starts == 5000)[0, 0]] += 1
    assert places.min() > 12 and places.max() < 60  # 33 are expected: two strata's places are independent


def test_max_tokens_puts_rows_of_a_length_together(folder, monkeypatch):
    monkeypatch.setattr(order, "WINDOW_BYTES", 1 << 20)
    loader = Loader(folder, max_tokens=300)
    widths = [batch["input_ids"].shape[1] for batch in loader]
    assert loader.receipt().counts["padding"] < 0.1 * loader.receipt().tokens
    assert widths not in (sorted(widths), sorted(widths, reverse=True))


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("more", [{}, {"shuffle": False}, {"rank": 1, "world_size": 3}, {"drop_last": True}])
def test_resuming_at_every_step_gives_the_unbroken_batches(folder, size, more):
    def train(state, most=None):
        """As a user would: a new loader, two epochs, and a stop with batches made ahead."""
        loader, seen = Loader(folder, columns=COLUMNS, seed=3, **size, **more), []
        if state:
            loader.load_state_dict(json.loads(state))
            assert loader.state_dict() == json.loads(state)
        for epoch in range(loader.epoch, 2):
            loader.set_epoch(epoch)
            for batch in loader:
                seen.append({name: tensor.tolist() for name, tensor in batch.items()})
                if len(seen) == most:
                    return seen, json.dumps(loader.state_dict())
        return seen, json.dumps(loader.state_dict())

    unbroken, end = train(None)
    assert train(end)[0] == [] and len(end) < 400
    for stride in (1, 7):
        seen, state = [], None
        while len(seen) < len(unbroken):
            some, state = train(state, stride)
            assert some
            seen += some
        assert seen == unbroken


def test_a_state_is_used_once_and_serves_every_rank_and_copy(folder, tmp_path):
    first = Loader(folder, 16, columns=COLUMNS, rank=0, world_size=2)
    ids(itertools.islice(first, 5))
    second = Loader(shutil.copytree(folder, tmp_path / "copy"), 16, columns=COLUMNS, rank=1, world_size=2)
    whole = ids(second)
    second.load_state_dict(first.state_dict())
    assert (ids(second), ids(second)) == (whole[5:], whole)


def test_a_state_from_elsewhere_is_refused(folder, tmp_path):
    state = Loader(folder).state_dict()
    table = token_table(ROWS)
    reordered = write_folder(tmp_path / "reordered", table.take(np.arange(ROWS)[::-1]))
    for loader, given, message in [
        (Loader(reordered), state, "from other data"),
        (Loader(write_folder(tmp_path / "fewer", table[: ROWS - 1])), state, "from other data"),
        (
            Loader(folder, 8, seed=1),
            state,
            "saved with batch_size=32, seed=0, and this loader has batch_size=8",
        ),
        (Loader(folder, rank=0, world_size=2), state, "world_size=1"),
        (Loader(folder, columns=COLUMNS), state, "saved with columns="),
        (Loader(folder), state | {"format_version": 2}, "format version 2"),
        (Loader(folder), state | {"step": 9}, "step 9 of an epoch that has 8"),
        (Loader(folder), state | {"step": "1"}, "whole number"),
        (Loader(folder), {"model": state}, "not the state of a memfit.Loader"),
        (Loader(folder), None, "not the state of a memfit.Loader"),
    ]:
        with pytest.raises(InputError, match=message):
            loader.load_state_dict(given)
