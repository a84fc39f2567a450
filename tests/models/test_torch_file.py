"""Reading what `torch.save` wrote: against torch, against bad files, and fuzzed."""

import collections
import io
import os
import pickle
import random
import tracemalloc
import zipfile
from contextlib import closing, suppress

import numpy as np
import pytest
import torch

from memfit import InputError
from memfit.models.checkpoints import shapes_of
from memfit.models.torch_file import parse_start
from memfit.models.weights import Weights
from support.pickles import save_pickle

FORMS = ["zipped", "older"]
FLOATS = (torch.float32, torch.float16, torch.bfloat16)


def random_view(rng, storage):
    """Any view that torch allows: overlapping, repeating or with wide gaps."""
    while True:
        shape = [rng.choice([0, 1, 2, 3, 7, 33, 130, 400]) for _ in range(rng.choice([0, 1, 2, 2, 2, 3]))]
        strides = [rng.choice([0, 1, 1, 2, 7, 33, 400, 401, 5000]) for _ in shape]
        span = 1 + sum(max(size - 1, 0) * step for size, step in zip(shape, strides, strict=True))
        if span <= len(storage) >= np.prod(shape):
            return storage.as_strided(shape, strides, rng.randrange(len(storage) - span + 1))


@pytest.mark.parametrize("form", FORMS)
def test_any_view_of_a_storage_is_read_as_torch_reads_it(tmp_path, form):
    rng, path = random.Random(0), tmp_path / "pytorch_model.bin"
    torch.manual_seed(0)
    storages = [torch.randn(200_000).to(dtype) for dtype in FLOATS]
    state = {f"view {at}": random_view(rng, rng.choice(storages)) for at in range(150)}
    save_pickle(state | {"ids": torch.arange(12).view(3, 4).T, "step": 7}, path, form)
    with closing(Weights([path])) as weights:
        for name, view in state.items():
            wanted = view.float().numpy()
            np.testing.assert_array_equal(weights.read(name, tuple(view.shape)), wanted, strict=True)
            if view.ndim == 2 and view.numel():
                rows, out = rng.choices(range(len(view)), k=3), np.empty((3, view.shape[1]), np.float32)
                weights.read_rows(name, rows, out)
                np.testing.assert_array_equal(out, wanted[rows])
                weights.read_into(name, out[:1], rows[1])
                np.testing.assert_array_equal(out[0], wanted[rows[1]])
        weights.stored("ids").read_bits(ids := np.empty((4, 3), np.int64))
        np.testing.assert_array_equal(ids, np.arange(12).reshape(3, 4).T)
        assert shapes_of(parse_start(path.read_bytes()[:30_000], ""), path.name) == weights.shapes


@pytest.mark.parametrize("protocol", [2, 4])
@pytest.mark.parametrize("zipped", [True, False])
def test_a_modules_own_state_with_parameters_and_ties(tmp_path, protocol, zipped):
    model = torch.nn.Sequential(torch.nn.Embedding(5, 3), torch.nn.Linear(3, 5), torch.nn.BatchNorm1d(5))
    model[1].weight, path = model[0].weight, tmp_path / "pytorch_model.bin"
    torch.save(
        model.state_dict(keep_vars=True),
        path,
        pickle_protocol=protocol,
        _use_new_zipfile_serialization=zipped,
    )
    with closing(Weights([path])) as weights:
        np.testing.assert_array_equal(weights.read("1.weight", (5, 3)), model[0].weight.detach())
        assert [name for name, one in weights.shapes.items() if one.shared] == ["0.weight", "1.weight"]


def archive(index, storage=bytes(24), compression=zipfile.ZIP_STORED, **more):
    with zipfile.ZipFile(data := io.BytesIO(), "w", compression) as members:
        for name, contents in {"data.pkl": index, "data/0": storage, **more}.items():
            members.writestr(f"model/{name}", contents)
    return data.getvalue()


def index_of(start=0, shape=(2, 3), strides=(3, 1), items=6):
    """The pickle of one tensor, whose numbers torch has not checked."""

    class Tensor:
        def __reduce__(self):
            return torch._utils._rebuild_tensor_v2, (
                ...,
                start,
                shape,
                strides,
                False,
                collections.OrderedDict(),
            )

    class Pickler(pickle.Pickler):
        def persistent_id(self, value):
            return ("storage", torch.FloatStorage, "0", "cuda:0", items) if value is ... else None

    Pickler(data := io.BytesIO(), 2).dump({"w": Tensor()})
    return data.getvalue()


def refusal(tmp_path, data):
    (path := tmp_path / "pytorch_model.bin").write_bytes(data)
    with pytest.raises(InputError, match=r"pytorch_model\.bin") as error:
        Weights([path])
    return str(error.value)


def test_python_2s_spelling(tmp_path):
    """Its strings are bytes, and it gave an OrderedDict its items as a list."""
    tensor = index_of().partition(b"wq\x01")[2].removesuffix(b"s.")
    index = b"\x80\x02ccollections\nOrderedDict\n]](U\x01w" + tensor + b"ea\x85R."
    data = archive(index, version="3")
    assert list(torch.load(io.BytesIO(data), "cpu")) == ["w"]
    (path := tmp_path / "pytorch_model.bin").write_bytes(data)
    with closing(Weights([path])) as weights:
        assert weights.read("w", (2, 3)).sum() == 0


@pytest.mark.parametrize("form", FORMS)
def test_a_name_outside_the_list_is_refused_and_never_called(tmp_path, form):
    class Makes:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    for value, named in ((Makes(), "posix.mkdir"), (torch.nn.Linear(2, 2), "Linear"), (np.ones(2), "numpy")):
        save_pickle({"w": torch.ones(2), "more": value}, data := io.BytesIO(), form)
        assert named in refusal(tmp_path, data.getvalue())
    assert "posix.mkdir" in refusal(tmp_path, pickle.dumps(Makes()))
    assert not (tmp_path / "made").exists()


BAD = {
    "start": (lambda: archive(index_of(start=1)), "outside"),
    "strides": (lambda: archive(index_of(strides=(4, 1))), "outside"),
    "backwards": (lambda: archive(index_of(start=3, strides=(-3, 1))), "not a whole"),
    "expanded": (lambda: archive(index_of(shape=(1 << 40, 3), strides=(0, 1))), "larger than the file"),
    "longer storage": (lambda: archive(index_of(start=900, items=1000)), "not a whole"),
    "no storage": (lambda: archive(index_of().replace(b"\x000q", b"\x001q")), "not a whole"),
    "compressed": (lambda: archive(index_of(), compression=zipfile.ZIP_DEFLATED), "compressed"),
    "big-endian": (lambda: archive(index_of(), byteorder="big"), "little-endian"),
    "a trainer's": (lambda: archive(pickle.dumps({"state_dict": {}, "epoch": 1}, 2)), "'state_dict'"),
    "pointer": (lambda: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    "empty": (lambda: b"", "not a whole"),
    "long index": (lambda: archive(b"\x80\x02" + b"N" * (2 << 20)), "more shards"),
    "many members": (
        lambda: archive(index_of(), **{f"{at:0>30000}": b"" for at in range(40)}),
        "more shards",
    ),
    "many objects": (lambda: archive(b"\x80\x02" + b"}" * 900_000), "more shards"),
    "far memo": (lambda: archive(b"\x80\x02}r\xff\xff\xff\x7f."), "no named tensors"),
    "long text": (lambda: archive(b"\x80\x02X\xff\xff\xff\x7fa"), "not a whole"),
    "doubling key": (lambda: archive(b"\x80\x02})" + b"q\x00h\x00\x86" * 99 + b"Ns."), "not text"),
    "deep": (lambda: archive(b"\x80\x02)" + b"\x85" * 30_000 + b"."), "no named tensors"),
}


@pytest.mark.parametrize("case", BAD)
@pytest.mark.slow_but(*BAD.keys() - {"many objects"})
def test_a_bad_file_is_refused_in_little_memory(tmp_path, case):
    make, said = BAD[case]
    data = make()
    tracemalloc.start()
    try:
        assert said in refusal(tmp_path, data)
        assert tracemalloc.get_traced_memory()[1] < 20 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("form", FORMS)
def test_a_byte_that_is_lost_or_added_among_the_values_is_noticed(tmp_path, form):
    save_pickle({"a": torch.ones(500), "b": torch.ones(500)}, saved := io.BytesIO(), form)
    data = saved.getvalue()
    for at in (data.index(b"\x80\x3f" + b"\x00\x00\x80\x3f" * 9), data.rindex(b"\x00\x00\x80\x3f" * 9)):
        for damaged in (data[:at], data[:at] + data[at + 1 :], data[:at] + b"\0" + data[at:]):
            assert "again" in refusal(tmp_path, damaged)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("count", [400, pytest.param(20_000, marks=pytest.mark.slow)])
@pytest.mark.filterwarnings("ignore:invalid escape sequence")
def test_fuzzed(tmp_path, form, count):
    """A damaged file is refused, or else all its tensors lie inside it. Nothing else is ever raised."""
    rng, path, whole = random.Random(count), tmp_path / "pytorch_model.bin", torch.arange(24.0)
    state = {"a": whole.view(4, 6).T, "b": whole[5:11], "c": torch.nn.Parameter(torch.ones(2, 2).half())}
    save_pickle(collections.OrderedDict(state), saved := io.BytesIO(), form)
    original, opened = saved.getvalue(), 0
    for _ in range(count):
        data = bytearray(original)
        for _ in range(rng.choice([1, 1, 2, 5])):
            at, size = rng.randrange(rng.choice([450, len(data)])), rng.choice([1, 1, 1, 2, 4, 8])
            other = rng.randrange(len(original))
            new = rng.choice(
                [rng.randbytes(size), b"\xff" * size, bytes(size), original[other : other + size]]
            )
            data[at : at + (size if rng.random() < 0.9 else rng.randrange(9))] = new
        path.write_bytes(data)
        with suppress(InputError):
            parse_start(bytes(data), "")
        try:
            weights = Weights([path])
        except InputError:
            continue
        with closing(weights):
            opened += 1
            for name, (dtype, shape, *_) in weights.shapes.items():
                if dtype in ("F32", "F16", "BF16") and 0 not in shape:
                    weights.read(name, shape)
    assert count // 20 < opened < count * 0.9
