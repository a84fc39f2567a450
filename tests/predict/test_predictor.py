"""What a `Predictor` does besides predicting: it counts, travels as a pickle, and frees its memory."""

import gc
import pickle
import shutil
import threading
import weakref
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import pytest

import memfit


def test_cut_texts_are_counted_with_one_warning(zoo):
    with memfit.load(zoo(), max_length=16) as model, pytest.warns(UserWarning, match="16 tokens") as caught:
        list(model.predict(["short", "word " * 14, None]))
        assert model.counts == {"truncated": 0, "replaced": 0, "rejected": 0}
        list(model.predict(["word " * 15, "short", "word " * 99]))
        list(model.predict(["word " * 20]))
    assert model.counts["truncated"] == 3
    assert [warning.filename for warning in caught] == [__file__]


def test_a_pickle_loads_the_same_model_or_raises(zoo, tmp_path, monkeypatch):
    folder = shutil.copytree(zoo(), tmp_path / "model")
    monkeypatch.chdir(tmp_path)
    with memfit.load("model", prompt="query: ", dimensions=8) as model:
        expected, pickled = next(model.predict(["a text"])), pickle.dumps(model)
    assert len(pickled) < 4096
    monkeypatch.chdir(folder)
    shutil.copyfile(zoo() / "model.safetensors", folder / "model.safetensors")  # a copy has another date
    with pickle.loads(pickled) as copy:
        np.testing.assert_array_equal(next(copy.predict(["a text"])), expected)
    with (folder / "model.safetensors").open("r+b") as file:
        file.seek(100_000)
        file.write(b"\1\2\3\4")
    with pytest.raises(memfit.InputError, match=r"model\.safetensors has changed"):
        pickle.loads(pickled).predict(["a text"])
    with pytest.raises(memfit.MemfitError, match="closed"):
        pickle.dumps(model)


@pytest.mark.slow
def test_a_pickle_in_another_process(zoo):
    program = "list(model.predict(['a text']))"
    with memfit.load(zoo()) as model, ProcessPoolExecutor(1, get_context("spawn")) as pool:
        there = pool.submit(eval, program, {"model": model}).result()
        np.testing.assert_array_equal(there, list(model.predict(["a text"])))


@pytest.mark.parametrize("task", ["embed", "ner"])
def test_closing_frees_the_model_while_the_predictor_is_still_held(zoo, task):
    model = memfit.load(zoo("bert", task))
    list(model.predict(["a text"]))
    parts = [weakref.ref(part) for part in (model._pipeline.runner, model._pipeline.ways.task.tokenizer)]
    gc.disable()
    try:
        model.close()
        assert [part() for part in parts] == [None, None]
    finally:
        gc.enable()


def test_a_predictor_that_is_collected_on_its_own_thread_closes(zoo):
    """The collector runs on whichever thread allocates, and closing waits for the threads."""
    model = memfit.load(zoo("modernbert", layers=3), max_length=1024, threads=2)
    pipeline, closed = model._pipeline, threading.Event()
    runner, task = pipeline.runner, pipeline.ways.task
    unload, reduce, last = runner._unload, task.reduce, [model]
    runner._unload = lambda: (unload(), closed.set())
    task.reduce = lambda *given: (last.clear(), reduce(*given))[1]
    del model
    runner.submit([task.tokenizer.template.single([5] * 700)])
    assert closed.wait(60)


def test_a_new_length_never_loads_another_model(zoo, tmp_path):
    folder = shutil.copytree(zoo(), tmp_path / "model")
    with memfit.load(folder) as model:
        shutil.copyfile(zoo(layers=3) / "model.safetensors", folder / "model.safetensors")
        with pytest.raises(memfit.InputError, match="has changed"):
            model.max_length = 16
