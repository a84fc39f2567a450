"""Training on several ranks, against one process. The ranks are threads here, and talk over loopback."""

import inspect
import json
import os
import random
import shutil
import threading
import time
from contextlib import closing
from functools import partial, partialmethod
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import memfit
from memfit import DoesNotFit, InputError, MemfitError
from memfit.memory.buffers import Scratch
from memfit.runtime.tagger import crf
from memfit.runtime.tagger.packing import Packing
from memfit.train import loop
from memfit.train.distributed import gloo, rendezvous
from memfit.train.distributed.exchange import SwapBoxes
from memfit.train.distributed.process_group import Ranks, torchrun_ranks
from memfit.train.finetune import windows
from memfit.train.frozen.learner import FrozenLearner
from memfit.train.job import run_train
from memfit.train.options import TrainOptions
from support.command import MIB, read_jsonl, write_jsonl
from support.tagged import NAMES, read_log, sentences, tags_of, write_conll, write_vectors

TRAIN, DEV = sentences(45), sentences(15, seed=1)
USUAL = {name: keyword.default for name, keyword in inspect.signature(memfit.train).parameters.items()}
USUAL |= {"model": "glove.txt", "inputs": "train.conll", "output": "out", "epochs": 2, "threads": 1}
USUAL |= {"dropout": 0, "learning_rate": 0.01}


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "caches"))
    monkeypatch.setattr(import_module("memfit.train.job"), "find_spec", lambda name: None)
    monkeypatch.setattr(gloo, "_BEAT_SECONDS", 0.05)
    write_conll("train.conll", TRAIN)
    write_conll("dev.conll", DEV)
    write_vectors("glove.txt")
    return tmp_path


def on_ranks(size, work, **place):
    """What each rank's `work` returns or raises."""
    said, ends, everyone = [None] * size, [None] * size, threading.Barrier(size)

    def run(rank):
        def meet(text):
            said[rank] = text
            everyone.wait(60)
            return said

        try:
            ends[rank] = work(Ranks(rank, size, "127.0.0.1", meet, **place))
        except Exception as error:
            ends[rank] = error

    threads = [threading.Thread(target=run, args=(rank,), daemon=True) for rank in range(size)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(120)
        assert not thread.is_alive(), "a rank hangs"
    return ends


def attempt(*each, own_inputs=False, **options):
    """A rank for each dict of options."""
    return on_ranks(
        len(each),
        lambda ranks: run_train(
            TrainOptions.parse(USUAL | options | each[ranks.rank]), whole_process=False, ranks=ranks
        ),
        own_inputs=own_inputs,
    )


def train(*each, **options):
    receipts = attempt(*each, **options)
    for end in receipts:
        if isinstance(end, Exception):
            raise end
    return receipts


def alone(**options):
    return memfit.train(**USUAL | {"output": "one"} | options)


def assert_same_training(folder, other):
    for ours, theirs in zip(read_log(folder), read_log(other), strict=True):
        assert ours["loss"] == pytest.approx(theirs["loss"], rel=1e-5)
        assert (ours["words"], ours.get("validation")) == (theirs["words"], theirs.get("validation"))
    ours, theirs = (json.loads(Path(place, "training.json").read_text()) for place in (folder, other))
    assert ours == theirs
    ours, theirs = (load_file(f"{place}/tagger.safetensors") for place in (folder, other))
    for name in ours:  # Adam makes a whole step of a gradient that is all rounding, so a few weights differ
        assert np.quantile(abs(ours[name] - theirs[name]), 0.9) < 1e-4, name


def table(path, made):
    return write_jsonl(path, [{"tokens": words, "tags": tags_of(len(words), spans)} for words, spans in made])


def test_two_hosts_with_no_disk_in_common_give_one_process_s_training(zoo, here):
    options = {"validation": "dev.conll", "test": "dev.conll", "receipt": "receipt.json"}
    one = alone(model=zoo(), **options)
    copy = shutil.copytree(zoo(), here / "copy", copy_function=shutil.copyfile)  # with other dates
    second = {"model": copy, "cache_dir": "second", "output": "elsewhere/out", "receipt": "elsewhere/receipt"}
    receipts = train({"model": zoo(), "cache_dir": "first"}, second, **options)
    assert_same_training("out", "one")
    assert not (here / "elsewhere").exists() and read_log("out")[-1]["validation"]["f1"] > 0
    assert memfit.evaluate("out", "dev.conll")["f1"] == pytest.approx(one.plan["test_f1"])

    for receipt in receipts:
        assert (receipt.rows, receipt.tokens) == (one.rows, one.tokens)
        assert receipt.plan["embedded_tokens"] == one.plan["embedded_tokens"]
    for rank, cache in enumerate(("first", "second")):
        words = [sum(len(words) for words, _ in made[rank::2]) for made in (TRAIN, DEV)]
        assert receipts[0].plan["shares"][rank]["words"] == words[0]
        assert sum(path.stat().st_size for path in Path(cache).glob("*/rows")) == 2 * 32 * sum(words)


def test_ranks_with_no_sentence_in_a_batch_and_a_held_out_share(here, capsys):
    with open("train.conll", "a") as file:
        file.write("\nragged\n\nParis B-LOC\n")
    options = {"batch_size": 2, "epochs": 1, "validation_split": 0.5, "skip_bad_rows": True, "limit": 47}
    alone(**options, quiet=True)
    receipts = train({}, {}, {}, **options)
    assert_same_training("out", "one")
    assert read_jsonl("out.rejected") == read_jsonl("one.rejected") and receipts[2].counts["rejected"] == 1
    assert capsys.readouterr().err.count("epoch 1/1") == 1


def test_partitions_of_any_size_give_the_training_of_their_concatenation(zoo, capsys):
    only = [sentences(6, seed, {label: NAMES[label]}) for seed, label in enumerate(("ORG", "LOC"))]
    parts = [[], only[0], only[1] + TRAIN]
    checks = [DEV, [], sentences(5, names={"GPE": NAMES["LOC"]})]
    whole = [
        table(f"{role}.jsonl", [one for part in made for one in part])
        for role, made in enumerate((parts, checks))
    ]
    alone(model=zoo(), inputs=whole[0], validation=whole[1], quiet=True)

    def run(name):
        each = [
            {"inputs": table(f"{name}{rank}.jsonl", part), "validation": table(f"{name}{rank}v.jsonl", check)}
            for rank, (part, check) in enumerate(zip(parts, checks, strict=True))
        ]
        for own in each[1:]:
            with open(own["inputs"], "a") as file:
                file.write('{"tokens": ["a"], "tags": []}\n')
        return train(*each, model=zoo(), own_inputs=True, skip_bad_rows=True)

    assert run("first")[0].counts["rejected"] == 2
    assert_same_training("out", "one")
    assert [row["file"] for row in read_jsonl("out.rejected")] == ["first1.jsonl", "first2.jsonl"]
    assert "the label 'GPE', which the training data lacks" in capsys.readouterr().err
    again = run("renamed")
    assert "up to date" in capsys.readouterr().err and again[2].plan["epochs_run"] == 2


def test_fine_tuning_on_two_ranks_gives_one_process_s_losses_and_weights(zoo, monkeypatch, request):
    import torch

    from memfit.runtime.torch.runner import quiet_transformers
    from memfit.train.finetune import method as finetune

    # Loading and tracing change settings of the whole process, which real ranks do not share.
    lock = threading.Lock()
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    request.addfinalizer(partial(torch._C._set_mkldnn_enabled, torch._C._get_mkldnn_enabled()))

    def in_turn(self, call, *arguments):
        with lock:
            return call(self, *arguments)

    for name in ("__init__", "plan", "open"):
        monkeypatch.setattr(
            finetune.Finetuning, name, partialmethod(in_turn, getattr(finetune.Finetuning, name))
        )
    write_conll("train.conll", TRAIN[:14] + sentences(1, parts=(40, 40)))
    options = {"model": zoo(), "method": "finetune", "batch_size": 3, "learning_rate": 1e-3, "max_length": 32}
    options |= {"validation": "dev.conll"}
    with quiet_transformers():
        alone(**options)
        train({}, {}, **options)
    for ours, theirs in zip(read_log("out"), read_log("one"), strict=True):
        assert ours["loss"] == pytest.approx(theirs["loss"], rel=1e-5)
        assert (ours["words"], ours["validation"]) == (theirs["words"], theirs["validation"])
    ours, theirs = (load_file(f"{folder}/model.safetensors") for folder in ("out", "one"))
    for name in theirs:
        if not name.endswith("key.bias"):  # its gradient is nothing but rounding
            np.testing.assert_allclose(ours[name], theirs[name], atol=2e-4, err_msg=name)


@pytest.mark.parametrize("counts", [(28, 4), (0, 9, 40), (0, 0), (900, 700)])
def test_evening_a_batch_keeps_each_window_once_and_shares_out_the_tokens(counts):
    chance = np.random.default_rng(sum(counts))

    def window():
        tokens = chance.integers(3, 40)
        words = chance.integers(1, tokens)
        return windows.Example(
            *(chance.integers(0, 40_000, size) for size in (tokens, words, words)), tokens // 2
        )

    def work(ranks):
        with gloo.joined(ranks) as group:
            return list(windows.evened(iter(given[ranks.rank]), group, pads=True))

    def contents(shares):
        return sorted([*map(list, (*one[:3], [one.second_start]))] for share in shares for one in share)

    given = [[window() for _ in range(count)] for count in counts]
    shares = on_ranks(len(counts), work)
    assert contents(shares) == contents(given)
    tokens = [sum(len(one.ids) for one in share) for share in shares]
    assert max(tokens) <= 1.5 * min(tokens)


@pytest.mark.slow
def test_a_job_that_one_rank_stops_resumes_on_as_many_ranks_or_on_one(monkeypatch):
    monkeypatch.setattr(loop, "_CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(loop, "_CHECKPOINT_SPACING", 0)
    update = FrozenLearner.update

    def failing(self, step, *rest):
        if step == 4 and self._group.rank == 1:
            raise MemfitError("its disk has gone")
        update(self, step, *rest)

    for name, dropout in (("dropping", 0.5), ("plain", 0)):
        with monkeypatch.context() as patch:
            patch.setattr(FrozenLearner, "update", failing)
            errors = attempt({}, {}, output=name, dropout=dropout)
        assert list(map(str, errors)) == ["rank 1: its disk has gone", "its disk has gone"]
        assert not Path(name).exists()
    resumed = train({}, {"output": "elsewhere"}, output="dropping", dropout=0.5)
    assert resumed[1].plan["resumed_rows"] > len(TRAIN)
    train({}, {}, dropout=0.5)
    assert Path("dropping/tagger.safetensors").read_bytes() == Path("out/tagger.safetensors").read_bytes()
    assert alone(output="plain").plan["resumed_rows"] > len(TRAIN)
    alone()
    assert_same_training("plain", "one")


@pytest.mark.parametrize(
    ("second", "kind", "message"),
    [
        ({"inputs": "missing.conll"}, InputError, "missing.conll"),
        ({"inputs": "retagged.conll"}, InputError, "training data differs between rank 0 (45 sentences) and"),
        ({"epochs": 3}, InputError, "--epochs (was 2, now 3)"),
        ({"test": "dev.conll"}, InputError, "--test"),
        ({"model": "other/glove.txt"}, InputError, "the model changed"),
        ({"inputs": "-"}, InputError, "standard input"),
        ({"budget": "20MiB"}, DoesNotFit, "each rank of glove.txt needs at least"),
    ],
)
def test_what_is_wrong_on_one_rank_is_the_error_of_both(second, kind, message):
    write_conll("retagged.conll", [*TRAIN[:-1], (TRAIN[-1][0], [("NEW", 0, 1)])])
    os.mkdir("other")
    write_vectors("other/glove.txt", more=["extra"])
    for error in attempt({}, second):
        assert type(error) is kind and message in str(error)
    assert not list(Path().glob("*out*"))


def test_ranks_of_one_host_divide_the_default_budget_and_threads_and_one_prints_the_dry_run(
    monkeypatch, capsys
):
    monkeypatch.setattr("memfit.memory.budget.available_bytes", lambda: 1000 * MIB)
    monkeypatch.setattr(import_module("memfit.train.distributed.rank"), "usable_cores", lambda: 3)
    flags = USUAL | {"dry_run": True, "threads": None}
    for receipt in on_ranks(
        2, lambda ranks: run_train(TrainOptions.parse(flags), whole_process=False, ranks=ranks), local_size=2
    ):
        assert (receipt.budget_bytes, receipt.plan["threads"]) == (400 * MIB, 1)
        assert receipt.plan["estimated_rows"] == len(TRAIN)
    assert capsys.readouterr().err.count("plan    2 ranks") == 1 and not Path("out").exists()


@pytest.fixture
def exchange():
    with closing(SwapBoxes()) as made:
        yield made


def test_a_rank_that_waits_for_a_swap_hears_of_the_others_error(exchange):
    def work(ranks):
        with gloo.joined(ranks) as group:
            if ranks.rank:
                raise InputError("a bad row")
            group.all_reduce(np.zeros(MIB, np.float32))

    for error in on_ranks(2, work, exchange=exchange):
        assert isinstance(error, InputError) and "a bad row" in str(error)


@pytest.mark.parametrize(("size", "forked"), [(2, False), (2, True), (3, True)])
def test_sums_of_any_length_and_no_socket_but_on_the_address_given(size, forked, exchange):
    def listening():
        rows = [line.split() for kind in ("tcp", "tcp6") for line in _lines(f"/proc/net/{kind}")]
        ours = {os.path.realpath(link).rpartition("/")[2] for link in Path("/proc/self/fd").iterdir()}
        return {row[1] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in ours}

    def work(ranks):
        with gloo.joined(ranks) as group:
            for count in (0, 1, 300_000, 2_100_001):
                values = np.arange(count, dtype=np.float32) % 1000 + ranks.rank
                group.expect(values)
                group.all_reduce(values)
                assert np.array_equal(values, np.arange(count) % 1000 * size + sum(range(size)))
            return group.gather("é" * ranks.rank), listening() - before

    before = listening()
    for gathered, places in on_ranks(size, work, exchange=exchange if forked else None):
        assert gathered == ["é" * rank for rank in range(size)]
        assert {place.partition(":")[0] for place in places} == {"0100007F"}


def _lines(path):
    return Path(path).read_text().splitlines()[1:] if Path(path).exists() else []


def test_a_slow_rank_is_waited_for_and_a_silent_one_is_not(monkeypatch):
    monkeypatch.setattr(gloo, "SILENT_SECONDS", 1.5)
    given_up = threading.Event()

    def work(ranks):
        try:
            with gloo.joined(ranks) as group:
                time.sleep(2 * ranks.rank)
                sums.append(group.totals(1))
                time.sleep(2 * ranks.rank)
                group.all_reduce(np.ones(MIB, np.float32))  # which goes another way
                time.sleep(2 * ranks.rank)
                sums.append(group.broadcast_object([2], source=1))
                if ranks.rank:  # as when a host loses power: its connections stay open
                    group._pulse.all_reduce = lambda states, real=group._pulse.all_reduce: (
                        given_up.wait(60) and real(states)
                    )
                    given_up.wait(60)
                group.totals(1)
        finally:
            given_up.set()

    sums = []
    errors = on_ranks(2, work)
    assert sums == [[2]] * 4 and all(isinstance(error, gloo.LostRank) for error in errors)
    assert "rank 0 lost rank 1" in str(errors[0])


def test_a_rank_that_is_lost_while_the_ranks_connect_is_not_waited_for(monkeypatch):
    monkeypatch.setattr(gloo, "SILENT_SECONDS", 1.5)
    device, calls = rendezvous._device, iter([True, False])

    def dying(ranks):
        if ranks.rank and not next(calls):
            raise MemfitError("killed")
        return device(ranks)

    def work(ranks):
        with gloo.joined(ranks):
            pass

    monkeypatch.setattr(rendezvous, "_device", dying)
    assert "rank 0 cannot reach the other ranks" in str(on_ranks(2, work)[0])


def test_ranks_meet_in_a_store_that_an_earlier_attempt_has_used(monkeypatch):
    store = rendezvous.dist.HashStore()
    with monkeypatch.context() as patch:
        patch.setattr(rendezvous, "RENDEZVOUS_SECONDS", 0.05)
        for rank, absent in ((1, 0), (2, 0), (0, 1)):
            with pytest.raises(MemfitError, match=f"rank {absent} of 3 did not join"):
                rendezvous._roll_call(store, Ranks(rank, 3))
    first, second = (set(on_ranks(3, lambda ranks: rendezvous._roll_call(store, ranks))) for _ in range(2))
    assert len(first) == len(second) == 1 and first != second


def test_torchrun_s_variables_and_workers_are_checked(monkeypatch):
    for workers in (0, -1, 1.5, 1000):
        with pytest.raises(InputError, match="--workers takes"):
            alone(workers=workers)
    for inputs in ("-", "/dev/stdin", {"tokens": []}):
        with pytest.raises(InputError, match="name the file"):
            alone(workers=2, inputs=inputs)
    given = {
        "RANK": "3",
        "WORLD_SIZE": "4",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": "1",
        "LOCAL_WORLD_SIZE": "2",
    }
    for name, value in given.items():
        monkeypatch.setenv(name, value)
    assert torchrun_ranks() == Ranks(3, 4, local_size=2)
    with pytest.raises(InputError, match="leave --workers out"):
        alone(workers=2)
    assert "ranks" not in alone(workers=1, epochs=1).plan
    for value in ("4", "first"):
        monkeypatch.setenv("RANK", value)
        with pytest.raises(InputError, match=f"RANK={value}"):
            torchrun_ranks()


def test_the_crf_by_products_equals_that_by_logarithms_up_to_its_limits():
    rng, chance = random.Random(0), np.random.default_rng(0)
    for trial in range(30):
        labels, packing = (
            rng.randint(1, 24),
            Packing([rng.choice([1, 2, 9, 60]) for _ in range(rng.randint(1, 5))]),
        )
        draw = (
            (lambda shape: chance.choice([-1, 1], shape))
            if trial % 2
            else (lambda shape: chance.random(shape) / 20)
        )
        outside, entity, going_on, touching = (
            (most * draw(shape)).astype(np.float32)
            for most, shape in (
                (75, packing.words),
                (75, (packing.words, 2, labels)),
                (25, (2, labels)),
                (25, 1),
            )
        )
        scores, steps = crf.Lattice(outside, entity), crf.Steps(going_on, touching)
        assert crf._is_mild(scores, steps)
        total, shares, taken = crf._by_products(packing, scores, steps)
        posterior = crf.Posterior(packing, scores, steps, Scratch.resident(1 << 16))
        assert total == pytest.approx(posterior.log_total, rel=1e-5, abs=1e-3)
        for found, wanted in zip((shares, taken), posterior.marginals(), strict=True):
            for name, values in vars(found).items():
                np.testing.assert_allclose(values, getattr(wanted, name), rtol=1e-3, atol=1e-4)
