"""What a checkpoint is counted at, against what `from_pretrained` really makes of it."""

import json
import sys
from pathlib import Path

import pytest
import torch
import transformers

import memfit
from memfit.estimate import estimator
from memfit.estimate import job as estimate_job
from memfit.memory.sizes import GIB, KIB, MIB
from memfit.models.folder import ModelFolder
from memfit.runtime.torch.tracing import configs, program
from memfit.runtime.torch.tracing.baseline import Baseline
from memfit.runtime.torch.tracing.checkpoint import Checkpoint, TensorOrigin
from memfit.runtime.torch.tracing.job import TorchJob
from memfit.runtime.torch.tracing.loading import described_checkpoint, likely_checkpoint, worst_checkpoint
from memfit.runtime.torch.tracing.trace import Trace, Weight
from memfit.runtime.torch.tracing.tracer import trace_job
from support.checkpoints import duplicated, resave, stored_as, untied, unused
from support.command import run, smallest_budget, write_jsonl
from support.tagged import sentences, write_conll

pytestmark = pytest.mark.filterwarnings("ignore")

SMALL = {"vocab_size": 4096, "hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
MODELS = {
    "t5": ("seq2seq", {"d_ff": 64, "d_kv": 32, "num_decoder_layers": 1, "decoder_start_token_id": 0}),
    "llama": ("causal-lm", {"intermediate_size": 64, "tie_word_embeddings": True}),
    "mixtral": ("causal-lm", {"intermediate_size": 128, "num_key_value_heads": 2, "num_local_experts": 4}),
    "bert": ("embed", {"intermediate_size": 64}),
}
TABLE_BYTES = 4096 * 64 * 4
OWN_HEAD = untied("model.embed_tokens.weight", "lm_head.weight")
T5_TABLES = ("shared.weight", "encoder.embed_tokens.weight", "decoder.embed_tokens.weight", "lm_head.weight")


def saved(folder, family, *changes, shards=1):
    task, settings = MODELS[family]
    config = transformers.AutoConfig.for_model(family, **SMALL, **settings)
    program.model_class(task).from_config(config).save_pretrained(folder / "plain")
    return resave(folder / "plain", folder / "model", *changes, shards=shards)


def really_loaded(folder, job):
    """The bytes of the model's tensors, and the names of those that lie in a mapped file."""
    model = program.load(folder, job)
    lines = (line for line in Path("/proc/self/maps").read_text().splitlines() if str(folder) in line)
    mapped = [range(*(int(end, 16) for end in line.split()[0].split("-"))) for line in lines]
    named = model.named_parameters(remove_duplicate=False)
    in_place = {name for name, values in named if any(values.data_ptr() in each for each in mapped)}
    return sum(values.nbytes for values in (*model.parameters(), *model.buffers())), in_place


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    ("family", "changes", "options"),
    [
        pytest.param("t5", [untied("shared.weight", "lm_head.weight")], {}, id="untied"),
        pytest.param("t5", [untied(*T5_TABLES)], {"dtype": "float16"}, id="all untied, and converted"),
        pytest.param("t5", [duplicated(*T5_TABLES)], {}, id="duplicated"),
        pytest.param("llama", [OWN_HEAD, stored_as("bfloat16")], {"dtype": "bfloat16"}, id="half"),
        pytest.param("llama", [stored_as("float16", dimensions=[1])], {}, id="mixed"),
        pytest.param("llama", [OWN_HEAD, unused(9)], {"task": "embed"}, id="an unused head"),
        pytest.param("bert", [], {"task": "fill-mask"}, id="a new head"),
        pytest.param("mixtral", [], {}, id="experts"),
    ],
)
def test_the_tensors_are_those_that_transformers_loads(tmp_path, family, changes, options):
    folder = saved(tmp_path, family, *changes, shards=3)
    job = TorchJob(**{"task": MODELS[family][0], "batch_size": 1, "length": 4} | options)
    config, headers = configs.read_config(folder / "config.json"), ModelFolder(folder, None).tensor_shapes()
    likely = likely_checkpoint(config, job, headers, sorted(folder.glob("*.safetensors")))
    trace, (size_bytes, in_place) = trace_job(config, job, likely.untied), really_loaded(folder, job)
    assert trace.weights_bytes == size_bytes
    for weight in (weight for weight in trace.weights if weight.name):
        source = likely.sources.get(weight.name)
        assert bool(source and not source.is_copied(weight)) == (weight.name in in_place), weight.name
    for worst in (worst_checkpoint(config, job, headers), worst_checkpoint(config, job, None)):
        most = trace_job(config, job, worst.untied)
        assert worst.whole_bytes(most) >= likely.whole_bytes(trace) >= size_bytes
        assert worst.loading_bytes(most, at_most=True) >= likely.loading_bytes(trace)


def test_from_a_config_alone_converting_and_joining_experts_count_the_files_copy_too():
    job = TorchJob("causal-lm", 1, 8)
    config = transformers.MixtralConfig(**SMALL, **MODELS["mixtral"][1])
    trace, expert_bytes = trace_job(config, job), 4 * 3 * 64 * 128 * 4
    stacked_bytes = expert_bytes * 2 // 3  # two of an expert's three matrices are joined
    joined = described_checkpoint(config, job, untied=False)
    assert joined.whole_bytes(trace) == trace.weights_bytes + expert_bytes + stacked_bytes
    config.dtype = torch.float16
    converted = described_checkpoint(config, job, untied=False)
    assert converted.loading_bytes(trace) == pytest.approx(1.5 * trace.weights_bytes, rel=0.01)
    pieces_bytes = converted.loading_bytes(trace, at_most=True) - converted.loading_bytes(trace)
    assert pieces_bytes == expert_bytes + stacked_bytes


def test_only_the_touched_part_of_a_table_is_resident_but_all_of_it_may_be():
    trace = Trace([Weight(GIB, GIB // 4, "float32", "table", rows=GIB // KIB, lookups=500)])
    checkpoint = Checkpoint({"table": TensorOrigin("F32")})
    assert checkpoint.resident_bytes(trace) == pytest.approx(1500 * 64 * KIB, rel=0.05)
    assert checkpoint.resident_bytes(trace, at_most=True) == GIB


@pytest.mark.parametrize(("other_file", "resident"), [("one", 10), ("two", 8)])
def test_a_shard_stays_mapped_if_one_of_its_tensors_is_used_in_place(other_file, resident):
    trace = Trace([Weight(4 * MIB, MIB, "float32", name, used_whole=True) for name in "ab"])
    checkpoint = Checkpoint({"a": TensorOrigin("F16", "one"), "b": TensorOrigin("F32", other_file)})
    assert checkpoint.resident_bytes(trace) == resident * MIB


@pytest.fixture
def estimate_here(monkeypatch):
    """With the child's work in this process, where there is no baseline to measure."""
    monkeypatch.setattr(estimator, "measure_baseline", lambda job: Baseline(0, 0))
    monkeypatch.setattr(
        estimate_job,
        "ask_child",
        lambda _, request, __: estimator._estimate(**json.loads(json.dumps(request))),
    )
    return lambda model: memfit.estimate(model, length=4, mode="training", malloc="fixed")


def test_a_head_that_is_stored_apart_is_trained_apart_whether_or_not_its_header_is_seen(
    tmp_path, estimate_here
):
    folder = saved(tmp_path, "llama", OWN_HEAD)
    tied, apart = estimate_here(tmp_path / "plain"), estimate_here(folder)
    assert apart.weights_bytes - tied.weights_bytes == TABLE_BYTES
    assert apart.peak_bytes - tied.peak_bytes >= 3 * TABLE_BYTES  # with its two moments
    (folder / "model.safetensors").rename(folder / "model.fp16.safetensors")
    unseen = estimate_here(folder)
    assert unseen.safe_limit_bytes > apart.safe_limit_bytes and "header" in unseen.notes[0]
    (folder / "model.fp16.safetensors").unlink()
    alone = estimate_here(folder)
    assert (alone.peak_bytes, alone.safe_limit_bytes) == (tied.peak_bytes, apart.safe_limit_bytes)


def test_an_adapter_that_cannot_be_merged_is_refused(tmp_path):
    for name in ("config.json", "adapter_config.json"):
        (tmp_path / name).write_text('{"model_type": "bert"}')
    with pytest.raises(memfit.InputError, match="adapter"):
        memfit.estimate(tmp_path)


@pytest.mark.slow
def test_the_safe_limit_is_above_the_real_peak_of_an_untied_checkpoint():
    found = memfit.estimate("google/flan-t5-small", length=64, verify=True)
    assert found.peak_bytes == pytest.approx(found.measured_peak_bytes, rel=0.06)
    assert found.measured_peak_bytes <= found.safe_limit_bytes <= 1.2 * found.measured_peak_bytes


@pytest.mark.slow
@pytest.mark.parametrize("verb", ["predict", "train"])
def test_a_budget_holds_with_tables_that_are_stored_apart_in_mixed_dtypes(zoo, tmp_path, verb):
    changes = untied(*T5_TABLES[:2]), stored_as("float64", dimensions=[2])
    plain = zoo("t5", "embed", hidden=768, layers=1, d_ff=64, num_decoder_layers=1)
    model = resave(plain, tmp_path / "model", *changes)
    if verb == "predict":
        words = [write_jsonl(tmp_path / "in.jsonl", [{"text": "a few words"}]), "-o", tmp_path / "out.jsonl"]
    else:
        source = write_conll(tmp_path / "in.conll", sentences(8, 0))
        words = [source, "-o", tmp_path / "out", "--method", "finetune", "--epochs", 1]
    budget = smallest_budget(model, *words, "--max-length", 32, verb=verb)
    done = run(verb, model, *words, "--max-length", 32, "--budget", budget)
    assert done.status == 0, done.stderr
    assert done.peak_bytes <= int(budget.removesuffix("MiB")) * MIB
