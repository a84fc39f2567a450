"""peer_models.py MODEL FOLDER: converts a BERT for ONNX Runtime and CTranslate2, in float32 and int8."""

import shutil
import sys
from pathlib import Path
from typing import Any

import onnx
import torch
from ctranslate2.converters import TransformersConverter
from harness import MINILM
from huggingface_hub import hf_hub_download
from onnxruntime.quantization import quantize_dynamic
from onnxruntime.transformers.optimizer import optimize_model
from transformers import AttentionInterface, AutoConfig, AutoModel

_MINILM_ONNX = "Xenova/all-MiniLM-L6-v2"  # the same weights, exported
_INPUTS = ["input_ids", "attention_mask", "token_type_ids"]


def _attention(module: Any, query: Any, key: Any, value: Any, bias: Any, **_: Any) -> tuple[Any, None]:
    """Divides the scores: ONNX Runtime's optimizer takes a multiplication here for the mask's."""
    scores = query @ key.transpose(2, 3) / module.attention_head_size**0.5 + bias
    return (scores.softmax(-1) @ value).transpose(1, 2), None


class _Encoder(torch.nn.Module):
    """BERT without its pooler, and with attention and its mask in a form that ONNX Runtime can fuse."""

    def __init__(self, model: str) -> None:
        super().__init__()
        AttentionInterface.register("fusable", _attention)
        self.bert = AutoModel.from_pretrained(model, attn_implementation="fusable")

    def forward(self, ids: torch.Tensor, mask: torch.Tensor, types: torch.Tensor) -> torch.Tensor:
        bias = (1.0 - mask.unsqueeze(1).unsqueeze(2).float()) * -10000.0
        return self.bert.encoder(self.bert.embeddings(ids, types), attention_mask=bias).last_hidden_state


def _export(model: str, path: Path) -> None:
    torch.onnx.export(
        _Encoder(model).eval(),
        tuple(torch.ones(2, 8, dtype=torch.long) for _ in _INPUTS),
        path,
        input_names=_INPUTS,
        output_names=["last_hidden_state"],
        dynamic_axes={name: {0: "batch", 1: "tokens"} for name in _INPUTS},
        opset_version=17,
        dynamo=False,
    )


def _quantize(source: Path, target: Path) -> None:
    # Neither option costs time. Without VNNI, sums of products saturate unless the range is reduced.
    types = {"DefaultTensorType": onnx.TensorProto.FLOAT}  # shape inference does not know fused operators
    quantize_dynamic(source, target, per_channel=True, reduce_range=True, extra_options=types)


def _split_weights(folder: Path) -> None:
    """ONNX Runtime maps weights that lie in a file of their own, which lowers its peak by up to a third."""
    for path in folder.glob("*.onnx"):
        weights = path.with_suffix(".weights")
        weights.unlink(missing_ok=True)
        onnx.save(onnx.load(path), path, save_as_external_data=True, location=weights.name)


def convert(model: str, folder: Path) -> None:
    plain, fused = folder / "float32.onnx", folder / "float32-fused.onnx"
    if model == MINILM:
        for name in ("config.json", "special_tokens_map.json", "tokenizer.json", "tokenizer_config.json"):
            shutil.copy(hf_hub_download(_MINILM_ONNX, name), folder / name)
        shutil.copy(hf_hub_download(_MINILM_ONNX, "onnx/model.onnx"), plain)
        shutil.copy(hf_hub_download(_MINILM_ONNX, "onnx/model_quantized.onnx"), folder / "int8.onnx")
    else:
        shutil.copy(hf_hub_download(model, "tokenizer.json"), folder / "tokenizer.json")
        _export(model, plain)
        _quantize(plain, folder / "int8.onnx")
    config = AutoConfig.from_pretrained(model)
    graph = optimize_model(str(plain), "bert", config.num_attention_heads, config.hidden_size, opt_level=0)
    if graph.get_fused_operator_statistics()["Attention"] != config.num_hidden_layers:
        raise SystemExit(f"ONNX Runtime's optimizer did not fuse the attention of {model}")
    graph.save_model_to_file(str(fused))
    _quantize(fused, folder / "int8-fused.onnx")
    _split_weights(folder)
    for dtype in ("float32", "int8"):
        TransformersConverter(model).convert(str(folder / f"{dtype}.ct2"), quantization=dtype, force=True)


if __name__ == "__main__":
    partial = Path(f"{sys.argv[2]}.partial")
    partial.mkdir(parents=True, exist_ok=True)
    convert(sys.argv[1], partial)
    partial.rename(sys.argv[2])
