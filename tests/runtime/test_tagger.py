"""The CRF against brute force, and the whole network's gradients against torch's."""

import itertools
import random

import numpy as np
import pytest
import torch

from memfit.memory.buffers import Scratch
from memfit.models.tagger import TaggerShape
from memfit.runtime.tagger import crf
from memfit.runtime.tagger.decoder import STRETCH_WORDS, pass_words, stretches
from memfit.runtime.tagger.network import Dropout, Parameters, Pass, scratch_floats
from memfit.runtime.tagger.packing import Packing
from memfit.runtime.tagger.spelling import _casing, shorten
from memfit.train.frozen.adam import Adam
from memfit.train.order import BatchOrder, permute


def is_legal(path):
    return all(
        not tag or tag % 2 or before in (tag - 1, tag) for before, tag in itertools.pairwise((0, *path))
    )


def legal_path(rng, length, labels):
    path = [0]
    for _ in range(length):
        going_on = [path[-1] + path[-1] % 2] * 2 if path[-1] else []
        path.append(rng.choice([0, 2 * rng.randrange(labels) + 1, *going_on]))
    return path[1:]


def path_scores(scores, going_on, touching):
    """Every legal path of one sentence, and its score. `scores` is [word, tag]."""
    paths = [path for path in itertools.product(range(scores.shape[1]), repeat=len(scores)) if is_legal(path)]
    tags = torch.tensor(paths)
    before, after = tags[:, :-1], tags[:, 1:]
    continued = going_on[(before - 1) % 2, (before - 1) // 2] * ((after > 0) & (after % 2 == 0))
    steps = continued + touching * ((before > 0) & (after % 2 == 1))
    return paths, scores[torch.arange(len(scores)), tags].sum(1) + steps.sum(1)


def by_tag(lattice):
    return np.column_stack((lattice.outside, lattice.entity.swapaxes(1, 2).reshape(len(lattice.outside), -1)))


@pytest.mark.parametrize("spread", [0.1, 1, 30, 1e3, 1e6])
def test_the_crf_equals_brute_force(spread):
    rng, chance = random.Random(0), np.random.default_rng(0)
    for _ in range(12):
        labels, lengths = rng.randint(1, 3), [rng.randint(1, 4) for _ in range(rng.randint(1, 4))]
        packing, words = Packing(lengths), sum(lengths)
        outside, entity, going_on, touching = (
            (spread * chance.standard_normal(shape)).astype(np.float32)
            for shape in (words, (words, 2, labels), (2, labels), 1)
        )
        lattice, steps = crf.Lattice(outside, entity), crf.Steps(going_on, touching)
        gold = [legal_path(rng, length, labels) for length in lengths]
        best = crf.best_path(packing, lattice, steps, Scratch.resident(1 << 12))[packing.rows]
        loss, d_scores, d_steps = crf.loss(
            packing, lattice, steps, np.concatenate(gold)[packing.order], Scratch.resident(1 << 12)
        )

        given = [
            torch.tensor(values, dtype=torch.float64, requires_grad=True)
            for values in (by_tag(lattice)[packing.rows], going_on, touching)
        ]
        expected, expected_best = 0, []
        for scores, path in zip(given[0].split(lengths), gold, strict=True):
            paths, totals = path_scores(scores, *given[1:])
            expected += totals.logsumexp(0) - totals[paths.index(tuple(path))]
            expected_best += paths[totals.argmax()]
        expected.backward()
        assert best.tolist() == expected_best
        assert loss == pytest.approx(expected.item(), rel=1e-5, abs=1e-5 * spread)
        for found, wanted in zip(
            (by_tag(d_scores)[packing.rows], d_steps.going_on, d_steps.touching), given, strict=True
        ):
            np.testing.assert_allclose(found, wanted.grad, atol=1e-4)


def test_decoding_is_legal_even_where_every_word_looks_like_an_inside_tag():
    chance, lengths = np.random.default_rng(0), [40, 1, 17, 17]
    packing, entity = Packing(lengths), chance.standard_normal((75, 2, 2500), np.float32)
    entity[:, 1] += 1e4
    steps = crf.Steps(np.zeros((2, 2500), np.float32), np.zeros(1, np.float32))
    tags = crf.best_path(
        packing, crf.Lattice(np.zeros(75, np.float32), entity), steps, Scratch.resident(1 << 17)
    )
    for path in np.split(tags[packing.rows], np.cumsum(lengths)[:-1]):
        assert is_legal(path.tolist()) and path[0] % 2 == 1 and len(set(path[1:])) <= 1


def torch_scores(weights, words, vectors):
    """The network for one sentence, from torch's own layers."""
    spelled = []
    for word in map(shorten, words):
        rows = [0, *(code if code < 384 else 384 + code % 640 for code in map(ord, word)), 0]
        filters = (
            weights["characters.filters"]
            .reshape(3, -1, weights["characters.filters"].shape[1])
            .permute(2, 1, 0)
        )
        values = torch.nn.functional.conv1d(weights["characters.table"][rows].T, filters)
        spelled.append(torch.cat((values.amax(1), torch.tensor(_casing(word)))))
    joined = torch.cat(
        ((vectors @ weights["vectors.weight"] + weights["vectors.bias"]).relu(), torch.stack(spelled)), 1
    )
    lstm = torch.nn.LSTM(joined.shape[1], weights["lstm.state"].shape[1], bidirectional=True).double()
    given = {}
    for direction, suffix in enumerate(("l0", "l0_reverse")):
        for theirs, ours in (("weight_ih", "input"), ("weight_hh", "state"), ("bias_ih", "bias")):
            entering, keeping, showing, candidate = weights[f"lstm.{ours}"][direction].T.squeeze(1).chunk(4)
            given[f"{theirs}_{suffix}"] = torch.cat((2 * entering, 2 * keeping, candidate, 2 * showing))
        given[f"bias_hh_{suffix}"] = 0 * given[f"bias_ih_{suffix}"]
    outputs = (
        torch.func.functional_call(lstm, given, joined)[0] @ weights["scores.weight"] + weights["scores.bias"]
    )
    return torch.cat((outputs[:, :1], (outputs[:, 3:, None] + outputs[:, None, 1:3]).flatten(1)), 1)


def random_weights(shape):
    weights = Parameters(shape)
    weights.flat[:] = 0.4 * np.random.default_rng(0).standard_normal(len(weights.flat))
    return weights


SMALL = TaggerShape(vector=7, labels=2, projection=6, character=4, filters=5, hidden=3)
SENTENCES = [["Zoë", "aaaaaa"], ["U.S.", "", "東京", "a-very-long-word-indeed-it-is"], ["42"], ["in", "Köln"]]


def test_the_network_and_its_gradients_equal_torchs():
    weights, gradients, rng = random_weights(SMALL), Parameters(SMALL), random.Random(0)
    vectors = np.random.default_rng(1).standard_normal((9, 7), np.float32)
    gold = [legal_path(rng, len(words), 2) for words in SENTENCES]
    tags, shares = Pass(weights, SENTENCES, vectors, Scratch.resident(1 << 15)).decode()
    loss = Pass(weights, SENTENCES, vectors, Scratch.resident(1 << 15)).backward(
        np.concatenate(gold), gradients
    )

    twins = {
        name: torch.tensor(values, dtype=torch.float64, requires_grad=True)
        for name, values in weights.named.items()
    }
    expected, best, marginals = 0, [], []
    for words, rows, path in zip(
        SENTENCES, torch.tensor(vectors).double().split([2, 4, 1, 2]), gold, strict=True
    ):
        paths, totals = path_scores(
            torch_scores(twins, words, rows), twins["crf.going_on"], twins["crf.touching"]
        )
        expected += totals.logsumexp(0) - totals[paths.index(tuple(path))]
        best += paths[totals.argmax()]
        marginals += (
            totals.softmax(0) @ (torch.tensor(paths) == torch.tensor(paths[totals.argmax()])).double()
        ).tolist()
    expected.backward()
    assert loss == pytest.approx(expected.item(), rel=1e-5) and tags.tolist() == best
    np.testing.assert_allclose(shares, marginals, atol=1e-5)
    for name, twin in twins.items():
        assert twin.grad.abs().max() > 1e-3
        np.testing.assert_allclose(gradients[name], twin.grad, atol=2e-5, err_msg=name)


def test_gradients_under_dropout_are_the_slopes_of_the_loss():
    weights, gradients, spare = random_weights(SMALL), Parameters(SMALL), Parameters(SMALL)
    vectors, tags = (
        np.random.default_rng(1).standard_normal((9, 7), np.float32),
        np.array([1, 2, 0, 3, 4, 1, 0, 0, 3]),
    )

    def loss(into):
        return Pass(
            weights, SENTENCES, vectors, Scratch.resident(1 << 15), Dropout(0.5, np.random.default_rng(3))
        ).backward(tags, into)

    loss(gradients)
    for name, values in weights.named.items():
        nudge = 1e-3 * gradients[name] / np.linalg.norm(gradients[name])
        values += nudge
        higher = loss(spare)
        values -= 2 * nudge
        assert (higher - loss(spare)) / 2e-3 == pytest.approx(
            np.linalg.norm(gradients[name]), rel=0.03, abs=0.005
        ), name
        values += nudge


@pytest.mark.parametrize(("vector", "labels"), [(1, 1), (768, 4), (50, 2500)])
@pytest.mark.parametrize("length", [1, STRETCH_WORDS])
def test_the_planned_buffer_holds_the_worst_pass(vector, labels, length):
    shape = TaggerShape(vector, labels)
    for training in (True, False):
        words = pass_words(shape, training) // length * length
        scratch, sentences = (
            Scratch.resident(scratch_floats(shape, words, training)),
            [["w" * 40] * length] * (words // length),
        )
        dropout = Dropout(0.5, np.random.default_rng(0)) if training else None
        run = Pass(Parameters(shape), sentences, scratch.take(words, vector), scratch, dropout)
        assert np.isfinite(
            run.backward(np.zeros(words, np.intp), Parameters(shape)) if training else run.decode()[1]
        ).all()


def test_adam_equals_torchs():
    chance = np.random.default_rng(0)
    weights = chance.standard_normal(70_000, np.float32)
    twin = torch.tensor(weights, requires_grad=True)
    ours = Adam(weights, weights.copy())
    theirs = torch.optim.Adam([twin], 0.01, betas=(0.9, 0.99))
    for step, scale in enumerate([1.0, 0.001, 0.5, 0.01]):
        gradient = chance.standard_normal(70_000, np.float32)
        twin.grad = scale * torch.tensor(gradient)
        torch.nn.utils.clip_grad_norm_([twin], 5.0)
        theirs.step()
        ours.update(gradient, scale, step, 0.01)
    np.testing.assert_allclose(weights, twin.detach(), atol=2e-6)


def test_stretches_keep_every_word_once():
    for words in [*range(1, 700), 5000]:
        kept = [at for start, end, own in stretches(words) for at in range(start, end)[own]]
        assert kept == list(range(words))


def test_an_epoch_has_every_sentence_once_and_resumes_at_any_step():
    rng = random.Random(0)
    for sentences in [2, 3, 16, 17, 1000, 9001]:
        order = BatchOrder(sentences, rng.randrange(sentences), rng.choice([1, 7, 32]), rng.randrange(9))
        held, first, second = list(order.validation()), list(order.batches(0)), list(order.batches(1))
        for batches in (first, second):
            assert sorted(itertools.chain(held, *batches)) == list(range(sentences))
            assert len(batches) == order.steps and {len(batch) for batch in batches[:-1]} <= {
                order.batch_size
            }
        assert first != second or order.trained < 6
        step = rng.randrange(order.steps + 1)
        assert list(order.batches(1, step)) == second[step:]


def test_a_shuffle_keeps_nothing_of_the_files_order():
    shuffled = permute(np.arange(50_000), 3_000_000_000, (0, 1))
    assert abs(np.corrcoef(shuffled[:-1], shuffled[1:])[0, 1]) < 0.02
    assert np.ptp(np.bincount(shuffled // 300_000_000)) < 500
