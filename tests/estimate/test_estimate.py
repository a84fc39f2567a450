"""`memfit estimate` from end to end. Each estimate starts torch in a child, so there are few of them."""

import inspect
import json
import re
import subprocess
import sys
from dataclasses import asdict
from types import SimpleNamespace

import pytest

import memfit
from memfit.estimate import elasticsearch, estimator
from memfit.estimate import job as estimate_job
from memfit.estimate.options import EstimateOptions
from memfit.estimate.own_job import describe_own_job
from memfit.estimate.table import format_table
from memfit.memory.sizes import GIB, MIB
from memfit.runtime.torch.tracing import configs
from memfit.runtime.torch.tracing.baseline import Baseline
from memfit.runtime.torch.tracing.job import PARTS, TorchJob
from support.command import MEMFIT, predict, write_jsonl

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def estimate(*words):
    done = subprocess.run([*MEMFIT, "estimate", *map(str, words)], capture_output=True, text=True)
    assert "Traceback" not in done.stderr, done.stderr
    return done


def test_an_estimate_is_near_the_real_peak():
    flags = {"task": "ner", "mode": "training", "batch_size": 4, "length": 256, "malloc": "fixed"}
    found = memfit.estimate(MINILM, **flags, verify=True)
    assert found.peak_bytes == sum(getattr(found, f"{part}_bytes") for part in PARTS)
    assert found.peak_bytes == pytest.approx(found.measured_peak_bytes, rel=0.05)
    assert found.measured_peak_bytes <= found.safe_limit_bytes <= 1.2 * found.measured_peak_bytes
    assert found.fits is None


@pytest.mark.slow
def test_elasticsearchs_fields_and_more_allocations():
    fields = json.loads(estimate(MINILM, "--malloc", "fixed", "--format", "elasticsearch").stdout)["metadata"]
    assert fields.keys() == {"per_deployment_memory_bytes", "per_allocation_memory_bytes"}
    assert fields["per_deployment_memory_bytes"] == 90_861_056  # as eland counts it
    three = memfit.estimate(MINILM, malloc="fixed", allocations=3, budget="1GiB")
    assert (three.job["task"], three.job["length"], three.fits) == ("embed", 512, True)
    assert three.activations_bytes == 3 * fields["per_allocation_memory_bytes"]
    spare = (GIB - three.safe_limit_bytes) / three.per_allocation_memory_bytes
    assert three.max_allocations - 3 == pytest.approx(spare, rel=0.1)


@pytest.mark.parametrize(
    ("sizes", "reserved"),
    [((40, 0, 0, 1), 320), ((20, 300, 30, 1), 350), ((50, 300, 50, 3), 500), ((9, 9, 9, 0), 0)],
)
def test_what_elasticsearch_reserves(sizes, reserved):
    assert elasticsearch.reserved_bytes(*(size * MIB for size in sizes[:3]), sizes[3]) == reserved * MIB


@pytest.mark.parametrize("reserved", [GIB, 5 * GIB, 40 * GIB])
def test_the_node_leaves_what_is_reserved(reserved):
    usual, automatic = elasticsearch.node_bytes(reserved)
    jvm = 0.4 * min(automatic, 16 * GIB) + 0.1 * max(0, automatic - 16 * GIB)
    assert [0.3 * usual, automatic - jvm - 200 * MIB] == pytest.approx([reserved + 30 * MIB] * 2)


@pytest.mark.slow
def test_a_job_that_does_not_fit_is_told_what_would(zoo, tmp_path):
    model = zoo(hidden=384, heads=12, layers=2)
    done = estimate(model, "--batch-size", 64, "--budget", "1GiB", "--plot", tmp_path / "peak.svg")
    assert done.returncode == 3 and "does not fit" in done.stderr
    fitting = [line for line in done.stdout.splitlines() if " fits " in line]
    assert "(--batch-size " in fitting[0] and "(memfit predict " in fitting[-1]
    assert "Elasticsearch would reserve" in done.stdout
    assert "largest safe batch" in (tmp_path / "peak.svg").read_text()


@pytest.mark.slow
def test_seven_billion_parameters_on_a_gpu_from_a_config_alone(tmp_path):
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "max_position_embeddings": 8192}
    (tmp_path / "config.json").write_text(json.dumps(config))
    found = json.loads(estimate(tmp_path / "config.json", "--device", "cuda", "--format", "json").stdout)
    assert found["device"]["weights_bytes"] == pytest.approx(4 * 6_738_415_616, rel=1e-6)
    assert found["device"]["peak_bytes"] == sum(found["device"][f"{part}_bytes"] for part in PARTS)
    cache_bytes = 32 * 2 * 8192 * 4096 * 4
    assert cache_bytes < found["device"]["activations_bytes"] < 1.3 * cache_bytes
    assert found["activations_bytes"] == 0 and "not been checked on a GPU" in found["notes"][0]


@pytest.mark.parametrize(
    ("available", "error", "said"),
    [
        ([100 * MIB], memfit.DoesNotFit, "only 100 MiB"),
        ([GIB, GIB, MIB], memfit.MemfitError, "stopped the job"),
    ],
)
def test_verify_does_not_exhaust_the_machine(zoo, monkeypatch, available, error, said):
    readings = iter(available)
    monkeypatch.setattr(estimate_job, "available_bytes", lambda: next(readings))
    sizes = {
        name: 500 * MIB for name in inspect.signature(memfit.Estimate).parameters if name.endswith("_bytes")
    }
    guess = memfit.Estimate(**sizes, job={"task": "embed", "batch_size": 1, "length": 8}, notes=[])
    with pytest.raises(error, match=said):
        estimate_job._verified(guess, estimate_job._ModelFiles(zoo(), None, None), {})


def defaults():
    return vars(EstimateOptions(model="model"))


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ({"task": "poem"}, "causal-lm"),
        ({"batch_size": 0}, "--batch-size"),
        ({"budget": "512"}, "512MiB"),
        ({"checkpointing": True}, "--mode training"),
        ({"device_budget": "1GiB"}, "GPU"),
        ({"plot": "peak.gif"}, ".png"),
        ({"plot": "/proc/peak.png", "length": 513}, "--plot /proc/peak.png cannot be written"),
        ({"plot": "hdfs://cluster/peak.png", "length": 513}, "URL"),
        pytest.param({"length": 513}, "maximum of 512", marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_bad_flags(zoo, flags, named):
    with pytest.raises(memfit.InputError, match=named):
        memfit.estimate(zoo(), **flags)


@pytest.mark.parametrize(
    ("config", "flags", "named"),
    [
        ({"model_type": "nonesuch"}, {}, "nonesuch"),
        ({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}, {}, "its own code"),
        ({"model_type": "bert", "attn_implementation": "someone/kernel"}, {}, "kernels from the hub"),
        ({"model_type": "bert", "quantization_config": {"bits": 4}}, {}, "quantized"),
        ({"model_type": "bert", "num_attention_heads": 5}, {}, "heads"),
        ({"model_type": "vit"}, {}, "pixel_values"),
        ({"model_type": "t5"}, {}, "--length"),
        ({"model_type": "bert"}, {"task": "seq2seq"}, "no seq2seq"),
        ({"model_type": "bert"}, {"mode": "training"}, "no loss"),
        ({"model_type": "gpt2"}, {"task": "causal-lm", "length": 1000, "new_tokens": 25}, "maximum of 1024"),
    ],
    ids=str,
)
def test_a_model_that_cannot_be_estimated(tmp_path, config, flags, named):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(memfit.InputError, match=named):
        estimator._settle_job(configs.read_config(tmp_path / "config.json"), defaults() | flags, embeds=False)


def estimate_here(monkeypatch, folder, config, flags, **request):
    """The child's work in this process, where there is no baseline to measure."""
    monkeypatch.setattr(estimator, "measure_baseline", lambda job: Baseline(0, 0))
    small = {"vocab_size": 99, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    (folder / "config.json").write_text(json.dumps(small | config))
    options = {
        name: value for name, value in (defaults() | flags).items() if name in TorchJob.__annotations__
    }
    request = {"embeds": False, "budgets": [None, None], "curves": False, "verifies": False} | request
    return estimator._estimate(str(folder / "config.json"), None, options, **request)


def test_a_classifier_that_takes_one_text_at_a_time_has_a_largest_batch_of_one(monkeypatch, tmp_path):
    flags, request = {"task": "classify", "length": 2}, {"budgets": [GIB, None], "curves": True}
    found = estimate_here(monkeypatch, tmp_path, {"model_type": "llama"}, flags, **request)
    assert (found["fits"], found["max_batch_size"]) == (True, 1)
    assert [[size for size, _ in points] for _, points in found["curves"]] == [[1], [1]]


def test_the_plotted_line_passes_through_the_job():
    curves = dict(estimator._curves(TorchJob("embed", 8, 64), 3, lambda job: job.batch_size**2))
    assert [8, 64] in curves[64] and [3, 9] in curves[64]


@pytest.mark.parametrize(("saved", "notes"), [("BertForPreTraining", 1), ("BertModel", 0)])
def test_a_head_that_is_left_out_is_noted(monkeypatch, tmp_path, saved, notes):
    found = estimate_here(monkeypatch, tmp_path, {"model_type": "bert", "architectures": [saved]}, {})
    assert ["without a head" in note for note in found["notes"]] == [True] * notes


def test_verify_on_a_gpu_that_is_not_there(monkeypatch, tmp_path):
    with pytest.raises(memfit.InputError, match="leave --verify out"):
        estimate_here(monkeypatch, tmp_path, {"model_type": "bert"}, {"device": "cuda:99"}, verifies=True)


def test_verify_does_not_run_another_config_than_it_estimated(tmp_path):
    for name in ("config.json", "wider.json", "model.safetensors"):
        (tmp_path / name).write_text('{"model_type": "bert"}')
    with pytest.raises(memfit.InputError, match=r"own config\.json"):
        memfit.estimate(tmp_path / "wider.json", verify=True)


def test_without_torch_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(memfit.InputError, match=r"memfit\[torch\]"):
        memfit.estimate(MINILM)


def test_the_table_starts_with_the_limit_and_a_budget_that_memfit_keeps(zoo, tmp_path):
    options = EstimateOptions.parse({"model": zoo(task="classify")})
    sizes = {
        name: 500 * MIB + 1
        for name in inspect.signature(memfit.Estimate).parameters
        if name.endswith("_bytes")
    }
    found = memfit.Estimate(**sizes, job=asdict(TorchJob("classify", 1, 64)), notes=[])
    limit, own, *_ = format_table(options.model, found, describe_own_job(options, found)).splitlines()
    assert limit.startswith("Set a memory limit of 501MiB")
    budget = re.search(r"budget of about (\d+)MiB", own)[1]
    rows = write_jsonl(tmp_path / "in.jsonl", [{"text": "Marta left"}])
    done = predict(
        options.model, rows, "-o", tmp_path / "out.jsonl", "--max-length", 64, "--budget", f"{budget}MiB"
    )
    assert done.status == 0 and int(budget) * MIB < 1.5 * done.peak_bytes


@pytest.mark.slow
@pytest.mark.parametrize(("task", "lora_rank"), [("ner", None), ("classify", 4), ("qa", None)])
def test_training_is_told_what_memfit_would_need(zoo, task, lora_rank):
    job = asdict(TorchJob(task=task, mode="training", batch_size=8, length=64, lora_rank=lora_rank))
    said = describe_own_job(
        EstimateOptions.parse({"model": zoo()}), SimpleNamespace(job=job, suggestions=None)
    )
    assert f"memfit train --method {'lora' if lora_rank else 'finetune'} --task {task}" in said
    assert 200 < int(re.search(r"about (\d+)MiB", said)[1]) < 800


@pytest.mark.parametrize(
    ("task", "rows"),
    [
        ("ner", [{"tokens": ["Marta", "left"], "tags": ["B-PER", "O"]}]),
        ("classify", [{"text": "Marta left", "label": "a"}, {"text": "it rains", "label": "b"}]),
    ],
)
def test_a_frozen_model_is_sent_to_the_dry_run(zoo, tmp_path, task, rows):
    data, folder = write_jsonl(tmp_path / "in.jsonl", rows * 2), tmp_path / "trained"
    memfit.train(zoo(), data, folder, task=task, epochs=1, cache_dir=tmp_path / "cache", quiet=True)
    with pytest.raises(memfit.InputError, match=r"that memfit trained.*`memfit predict .* --dry-run`"):
        memfit.estimate(folder)
