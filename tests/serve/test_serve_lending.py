"""Which batches get the idle cores, and that they give the same results with them."""

import signal
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import orjson
import pytest

import memfit
from memfit.models.folder import ModelFolder
from memfit.runtime.runner import Helpers
from memfit.serve.options import ServeOptions
from memfit.serve.server.batcher import Batch, Piece
from memfit.serve.server.lending import Lender
from memfit.serve.server.pool import Worker
from memfit.serve.worker.helping import HelpingThreads
from memfit.serve.worker.texts import ServedTask
from memfit.serve.worker.worker import RequestPart
from support.server import Server, wait_for

QUERY, LONG = 12, 100_000  # tokens, of a millisecond each


class FakePool:
    def __init__(self, workers, helpers=63, loaded=True):
        self.plan = SimpleNamespace(workers=workers, helpers=helpers)
        self.workers = [Worker(None) for _ in range(workers * loaded)]
        self.process, self.ready, self.batcher = loaded, len(self.workers), []

    @property
    def running(self):
        return sum(worker.batch is not None for worker in self.workers)

    def core_seconds(self, batch):
        return batch.tokens / 1000


def start(lender, pool, now, *sizes):
    """The cores of the batches for these requests, which arrive together."""
    free = [worker for worker in pool.workers if worker.batch is None][: len(sizes)]
    for worker, tokens in zip(free, sizes, strict=True):
        worker.batch, worker.helpers, worker.since = Batch([Piece(None, 0, 1, tokens)]), 0, now
    lender.observe(now)
    lender.lend([(pool, worker) for worker in free], now)
    return [worker.cores for worker in free]


def finish(lender, pool, now):
    for worker in pool.workers:
        worker.batch = None
    lender.observe(now)


@pytest.mark.parametrize(
    ("threads", "workers", "helpers", "sizes", "cores"),
    [
        (8, 8, 7, [QUERY], [8]),
        (8, 8, 2, [QUERY], [3]),
        (8, 8, 7, [QUERY] * 3, [3, 3, 2]),
        (8, 8, 7, [QUERY] * 8, [1] * 8),
        (64, 1, 63, [QUERY], [8]),
        (64, 1, 63, [LONG], [64]),
        (8, 3, 7, [LONG], [6]),
        (8, 8, 7, [LONG], [1]),
    ],
)
def test_batches_share_the_idle_cores(threads, workers, helpers, sizes, cores):
    pool = FakePool(workers, helpers)
    assert start(Lender([pool], threads, True), pool, 0, *sizes) == cores


@pytest.mark.parametrize(
    ("loaded", "together", "cores"), [(True, False, 2), (False, True, 2), (False, False, 4)]
)
def test_a_long_batch_leaves_cores_for_other_models(loaded, together, cores):
    pool = FakePool(1)
    assert start(Lender([pool, FakePool(2, loaded=loaded)], 4, together), pool, 0, LONG) == [cores]


def test_cores_are_kept_for_clients_that_will_be_back():
    pool = FakePool(2)
    lender = Lender([pool], 2, True)
    assert start(lender, pool, 0, QUERY, QUERY) == [1, 1]
    finish(lender, pool, 5)
    assert start(lender, pool, 5.01, QUERY) == [1]
    finish(lender, pool, 5.02)
    assert start(lender, pool, 6, QUERY) == [2]


def test_lent_cores_are_waited_for_but_not_for_ever():
    pool = FakePool(2)
    lender = Lender([pool], 2, True)
    start(lender, pool, 0, QUERY)
    assert lender.must_wait(0.5) and not lender.must_wait(2)
    assert start(lender, pool, 2, QUERY) == [1]
    finish(lender, pool, 3)
    assert not lender.must_wait(3)


@pytest.mark.parametrize("weights", ["resident", "streamed"])
@pytest.mark.parametrize("dtype", ["float32", "int16", "int8"])
def test_helpers_change_no_bit(zoo, tmp_path, weights, dtype):
    (tmp_path / "serve.toml").write_text(f'[models.m]\nmodel = "{zoo()}"\ndtype = "{dtype}"\n')
    options = ServeOptions.parse({"config": tmp_path / "serve.toml", "models": []}).models["m"]
    texts = [f"sentence {number} " * (1 + number) for number in range(30)]
    with memfit.load(zoo(), threads=1, dtype=dtype) as model:
        expected = np.array(list(model.predict(texts)))
    served, threads = ServedTask(ModelFolder(options.model, None), options, 1 << 16), HelpingThreads(3)
    served.load(weights)
    served.use(Helpers(threads, 3))
    part = RequestPart({}, {}, 0, [orjson.dumps({"text": text}) for text in texts])
    served.run([part])
    threads.dismiss()
    np.testing.assert_array_equal(np.array(list(map(orjson.loads, part.results)), np.float32), expected)


@pytest.mark.parametrize("weights", ["resident", "streamed"])
def test_a_workers_own_thread_runs_long_and_short_texts_in_one_batch(zoo, weights):
    """Those that are longer than a tile have buffers of another shape."""
    folder, texts = zoo("modernbert"), ["a b " * count for count in (3, 400, 1, 30, 300)]
    with memfit.load(folder, threads=1) as model:
        expected = np.array(list(model.predict(texts)))
    options = ServeOptions.parse({"models": {"m": folder}}).models["m"]
    served = ServedTask(ModelFolder(options.model, None), options, 1 << 16)
    served.load(weights)
    threads = threading.active_count()
    part = RequestPart({}, {}, 0, [orjson.dumps({"text": text}) for text in texts])
    served.run([part])
    assert part.tokens > 2 * 512 + 256 and not part.truncated and threading.active_count() <= threads
    np.testing.assert_allclose(list(map(orjson.loads, part.results)), expected, atol=2e-5)


def test_a_lone_request_gets_the_idle_cores_and_concurrent_ones_do_not(zoo, tmp_path):
    def cores():
        return [worker["cores"] for worker in server.pool("m")["workers"]]

    def thread_count(pid):
        return len(list(Path(f"/proc/{pid}/task").iterdir()))

    (tmp_path / "serve.toml").write_text(
        f'stall_seconds = 600\n[models.m]\nmodel = "{zoo()}"\ndtype = "int16"\n'
    )
    body = {"inputs": ["Where is my card?"]}
    with memfit.load(zoo(), threads=1, dtype="int16") as model:
        expected = np.array(list(model.predict(body["inputs"])))
    with Server("--config", tmp_path / "serve.toml", "--threads", 2, "--preload") as server:
        (first,) = server.workers("m")
        before = thread_count(first)
        server.kill(first, signal.SIGSTOP)
        sent = [server.send("/models/m/predict", body)]
        assert wait_for(lambda: any(found := cores()) and found) == [2]
        server.predict("m", ["A worker that hangs does not keep the cores from another."])
        server.kill(first, signal.SIGCONT)
        answers = [server.receive(sent.pop())]
        assert server.count("helped_batches", "m") == 1 and thread_count(first) == before + 1
        assert thread_count(server.pool("m")["loader"]["pid"]) == 1  # it forks

        workers = server.workers("m")
        for pid in (*workers, server.process.pid):
            server.kill(pid, signal.SIGSTOP)
        sent = [server.send("/models/m/predict", body) for _ in range(2)]  # so they arrive together
        server.kill(server.process.pid, signal.SIGCONT)
        assert wait_for(lambda: any(found := cores()) and found) == [1, 1]
        for pid in workers:
            server.kill(pid, signal.SIGCONT)
        answers += map(server.receive, sent)
        assert (server.count("helped_batches", "m"), server.count("batches", "m")) == (1, 4)
    for answer in answers:
        np.testing.assert_array_equal(np.array(answer.json["results"], np.float32), expected)
