"""Traces against torch's own count of a real run, and the allocators' models against what must hold."""

import itertools
import random
from dataclasses import replace

import pytest
import torch
import transformers
from torch.profiler import ProfilerActivity, profile

from memfit.errors import InputError
from memfit.estimate.fitting import Fitting, largest
from memfit.memory.sizes import KIB, MIB
from memfit.runtime.torch.tracing import configs, program
from memfit.runtime.torch.tracing.cuda_cache import reserved_bytes
from memfit.runtime.torch.tracing.glibc import heap_peaks
from memfit.runtime.torch.tracing.job import TorchJob
from memfit.runtime.torch.tracing.trace import Allocation, Trace, Weight
from memfit.runtime.torch.tracing.tracer import trace_job

pytestmark = pytest.mark.filterwarnings("ignore")

SMALL = {"vocab_size": 3000, "hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
BERT = transformers.BertConfig(**SMALL, intermediate_size=512)
LLAMA = transformers.LlamaConfig(**SMALL, intermediate_size=256, num_key_value_heads=2)
MISTRAL = transformers.MistralConfig(**SMALL, intermediate_size=256, num_key_value_heads=2, sliding_window=32)
T5 = transformers.T5Config(**SMALL, d_ff=256, d_kv=32, num_decoder_layers=2, decoder_start_token_id=0)
MIXTRAL = transformers.MixtralConfig(
    **SMALL, intermediate_size=256, num_key_value_heads=2, num_local_experts=4
)
NESTED = transformers.Gemma3Config(
    text_config={**SMALL, "intermediate_size": 256, "head_dim": 32, "sliding_window": 32},
    vision_config={
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
    },
    image_token_index=1,
)
TRAINING = {"mode": "training"}


def real_peak_bytes(config, job):
    """The most that torch's allocator held for tensors, over a real run."""
    model = program.model_class(job.task).from_config(config, dtype=getattr(torch, job.dtype))
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        program.run(model, job)
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda e: e.start_ns())))


@pytest.mark.parametrize(
    ("config", "task", "options"),
    [(BERT, task, {}) for task in ("embed", "fill-mask")]
    + [(BERT, task, TRAINING) for task in ("classify", "ner", "qa", "fill-mask")]
    + [
        (BERT, "ner", {**TRAINING, "checkpointing": True, "optimizer": "sgd"}),
        (BERT, "ner", {**TRAINING, "autocast": "bfloat16"}),
        (BERT, "ner", {"autocast": "bfloat16"}),
        (LLAMA, "causal-lm", TRAINING),
        (LLAMA, "causal-lm", {**TRAINING, "lora_rank": 4}),
        (LLAMA, "causal-lm", {"new_tokens": 12}),
        (MISTRAL, "causal-lm", {}),
        (NESTED, "causal-lm", {}),
        (LLAMA, "causal-lm", {"dtype": "bfloat16"}),
        (MIXTRAL, "causal-lm", TRAINING),
        (T5, "classify", {}),
        (T5, "seq2seq", TRAINING),
        (T5, "seq2seq", {"new_tokens": 12}),
    ],
    ids=lambda value: getattr(value, "model_type", None) or str(value),
)
def test_a_trace_has_the_tensors_of_a_real_run(config, task, options):
    job = TorchJob(task, 4, 96, **options)
    traced = sum(trace_job(config, job).peak_parts().values())
    assert traced == pytest.approx(real_peak_bytes(config, job), rel=0.05)


def test_generation_counts_the_cache_that_it_grows():
    job = TorchJob("causal-lm", 4, 8, new_tokens=2000)
    cache_bytes = 2 * 2 * 4 * 2007 * 64 * 4  # keys and values, layers, batch, tokens, width, bytes
    assert cache_bytes <= trace_job(LLAMA, job).peak_parts()["activations"] <= 1.4 * cache_bytes
    assert trace_job(MISTRAL, job).peak_parts()["activations"] <= 0.2 * cache_bytes


def test_an_operator_that_needs_real_values_is_an_error(monkeypatch):
    def forward(self, states):
        return states[states.sum(-1) > 0].mean() + states.repeat(1, 1, 4) if states.sum() > 0 else None

    monkeypatch.setattr(transformers.models.bert.modeling_bert.BertIntermediate, "forward", forward)
    with pytest.raises(InputError, match=r"cannot be traced at aten\..*modeling_bert\.py, line"):
        trace_job(BERT, TorchJob("embed", 1, 8))


def test_a_model_with_no_default_lora_is_an_error(monkeypatch):
    monkeypatch.setattr(transformers.BertConfig, "model_type", "unlisted")
    with pytest.raises(InputError, match="leave --lora-rank out"):
        trace_job(BERT, TorchJob("ner", 1, 8, lora_rank=4))


@pytest.mark.parametrize(
    ("config", "longest"),
    [(BERT, 512), (transformers.RobertaConfig(**SMALL, max_position_embeddings=514), 512), (T5, None)],
)
def test_the_longest_input(config, longest):
    assert configs.longest_input(configs.build_empty(config, "embed", "float32")) == longest


def random_trace(rng, sizes):
    trace, live = Trace([]), []
    for _ in range(200):
        if live and rng.random() < 0.5:
            trace.events.append((live.pop(rng.randrange(len(live))), False))
        else:
            live.append(Allocation(rng.choice(sizes)))
            trace.events.append((live[-1], True))
    trace.events += [(block, False) for block in live]
    return trace


def test_an_allocator_holds_at_least_what_is_alive_and_at_most_all_that_was_asked():
    rng = random.Random(0)
    for _ in range(20):
        trace = random_trace(rng, [0, 100, 70 * KIB, MIB, 3 * MIB, 12 * MIB, 40 * MIB])
        alive, asked = (
            sum(trace.peak_parts().values()),
            sum(block.size_bytes for block, _ in trace.repeated(3)),
        )
        assert all(alive <= peak <= asked for peak in (*heap_peaks(trace), reserved_bytes(trace)))


def test_glibc_wastes_nothing_on_blocks_that_it_maps():
    trace = random_trace(random.Random(0), [33 * MIB, 50 * MIB])
    assert set(heap_peaks(trace)) == {sum(trace.peak_parts().values())}


@pytest.mark.parametrize(
    ("sizes", "reserved"), [([1], 2), ([MIB] * 3, 4), ([MIB + 1], 20), ([9 * MIB] * 3, 40), ([11 * MIB], 12)]
)
def test_cuda_segments(sizes, reserved):
    assert reserved_bytes(Trace([Weight(size, size, "float32") for size in sizes])) == reserved * MIB


def test_on_cuda_attention_keeps_no_scores_for_dropout():
    job = TorchJob("ner", 2, 512, mode="training")
    on_cpu, on_cuda = (trace_job(BERT, replace(job, device=name)).peak_parts() for name in ("cpu", "cuda"))
    assert on_cpu["activations"] - on_cuda["activations"] > 2 * 2 * 4 * 512 * 512 * 4


def test_the_search_for_the_largest_that_fits_agrees_with_trying_all():
    rng = random.Random(0)
    for _ in range(300):
        steps = [rng.choice([0, 1, 1, 1, 30]) for _ in range(300)]
        loads = [size / 200 for size in itertools.accumulate(steps, initial=rng.randint(0, 250))]
        asked = []
        found = largest(
            lambda at, loads=loads, asked=asked: asked.append(at) or loads[at], rng.randint(1, 300), 300
        )
        assert found == max((at for at in range(1, 301) if loads[at] <= 1), default=0)
        assert len(asked) <= 30


def test_suggestions_keep_the_logical_batch_and_leave_out_what_does_not_help():
    fitting = Fitting(lambda job: (100 + job.batch_size * (5 if job.checkpointing else 10), 0), (175, None))
    job = TorchJob("ner", 24, 8, mode="training")
    found = fitting.suggestions(job, fitting.max_batch_size(job), 0)
    assert [(each["flags"], each["safe_limit_bytes"], each["fits"]) for each in found] == [
        ("--batch-size 6", 160, True),
        ("--checkpointing", 220, False),
    ]
    assert "over 4 steps" in found[0]["change"]


def test_tracing_leaves_torchs_random_state_alone():
    before = torch.random.get_rng_state()
    trace_job(BERT, TorchJob("embed", 1, 8))
    assert torch.equal(torch.random.get_rng_state(), before)
