"""Makes one of the checkpoints that `estimate_cases.py` names as `made/NAME`: `NAME FOLDER`."""

import sys
import tempfile
from pathlib import Path

import harness  # noqa: F401 - puts the tests' support on the path
import torch
import transformers
from estimate_cases import E5, SMOLLM, T5
from huggingface_hub import snapshot_download

from support.checkpoints import duplicated, resave, stored_as, untied, unused

_T5_TABLES = ("encoder.embed_tokens.weight", "decoder.embed_tokens.weight", "lm_head.weight")
# The published model (or None for random experts), the changes, and the number of shards.
_RECIPES = {
    "smollm-untied-sharded": (SMOLLM, [untied("model.embed_tokens.weight", "lm_head.weight")], 3),
    "t5-duplicated": (T5, [duplicated("shared.weight", *_T5_TABLES)], 1),
    "e5-float16-sharded": (E5, [stored_as("float16")], 4),
    "e5-mixed": (E5, [stored_as("bfloat16", dimensions=[2])], 1),
    "e5-unused-tensors": (E5, [unused(1 << 19)], 1),
    "experts-bfloat16-sharded": (None, [stored_as("bfloat16")], 2),
}
_EXPERTS = {"hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 4, "vocab_size": 8000}

if __name__ == "__main__":
    model, changes, shards = _RECIPES[sys.argv[1]]
    with tempfile.TemporaryDirectory() as source:
        if model is None:
            torch.manual_seed(0)
            transformers.MixtralForCausalLM(transformers.MixtralConfig(**_EXPERTS)).save_pretrained(source)
        else:
            source = snapshot_download(model, allow_patterns=["config.json", "model.safetensors"])
        resave(source, Path(sys.argv[2]), *changes, shards=shards)
