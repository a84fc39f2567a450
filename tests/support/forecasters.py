"""Forecasters with random weights, and independent answers for them.

The Chronos families are built and run by `chronos-forecasting`. Sundial and Timer-XL are written here in
plain torch, one series at a time, with no cache: each pass reads all the tokens again.
"""

import json
import warnings
from functools import partial

import numpy as np
import pandas as pd
import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional

from memfit.forecast.models.sundial import noise_source

FAMILIES = ("bolt", "chronos2", "sundial", "timer")
_DECILES = [number / 10 for number in range(1, 10)]


def _causal(kind, patch, steps, width, inner, layers, heads, **more):
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers}
    patches = {"input_token_len": patch, "output_token_lens": [steps]}
    return {"model_type": kind, **sizes, "num_attention_heads": heads, **patches, **more}


TINY = {
    "sundial": _causal("sundial", 8, 24, 32, 48, 2, 4, flow_loss_depth=2, num_sampling_steps=4),
    "timer": _causal("timer", 12, 12, 32, 48, 2, 4),
}
PUBLISHED = {
    "sundial": _causal("sundial", 16, 720, 768, 3072, 12, 12, flow_loss_depth=3, num_sampling_steps=50),
    "timer": _causal("timer", 96, 96, 1024, 2048, 8, 8),
}


def wave(points, seed=0):
    rng = np.random.default_rng(seed)
    return (20 + 5 * np.sin(np.arange(points) / rng.uniform(2, 6)) + rng.normal(size=points)).round(4)


def shops(lengths, ahead):
    """A long table with covariates. All of them but `heat` go on for `ahead` days after the sales."""
    parts = []
    for at, length in enumerate(lengths):
        days, rng = length + ahead, np.random.default_rng(at)
        part = pd.DataFrame({"shop": f"s{at}", "day": pd.date_range("2024-01-01", periods=days)})
        part["sold"], part["heat"] = (pd.Series(wave(length, seed + at)) for seed in (0, 10))
        part["price"], part["ad"] = wave(days, 20 + at), rng.choice(["tv", "none", "radio"], days)
        parts.append(part.assign(open=rng.random(days) < 0.7))
    return pd.concat(parts, ignore_index=True)


def make_forecaster(folder, family, sizes=TINY):
    """Saves one, and gives a function from a history to its [median and levels, step]."""
    torch.manual_seed(0)
    if family in ("bolt", "chronos2"):
        return _chronos(folder, family)
    model = _randomized({"sundial": _Sundial, "timer": _Timer}[family](sizes[family]))
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(sizes[family]))
    save_file(model.state_dict(), folder / "model.safetensors")
    return torch.no_grad()(model.answer)


_MADE = {}


def shared(family, tmp_path_factory):
    """A tiny one's folder and its answers, made once for all the tests."""
    if family not in _MADE:
        folder = tmp_path_factory.mktemp(family)
        _MADE[family] = folder, make_forecaster(folder, family)
    return _MADE[family]


def chronos_answer(pipeline, history, horizon, levels=(), **_):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of horizons beyond one pass
        found = pipeline.predict_quantiles([torch.tensor(history).float()], horizon, [0.5, *levels])[0]
    return found[0].reshape(horizon, -1).T.numpy()


def _randomized(model):
    for name, tensor in model.named_parameters():
        if tensor.ndim == 2:
            tensor.data.normal_(0, 1 if "relative" in name else 0.7 * tensor.shape[1] ** -0.5)
        else:
            tensor.data.normal_(float(name.endswith("weight")), 0.1)
    return model.eval()


def _chronos(folder, family):
    from chronos import chronos2, chronos_bolt

    sizes = {"d_model": 32, "d_ff": 48, "d_kv": 8, "num_heads": 3, "num_layers": 2}
    own = {"context_length": 600, "input_patch_size": 4, "input_patch_stride": 4, "use_reg_token": True}
    if family == "bolt":
        own |= {"prediction_length": 12, "quantiles": _DECILES}
        config = chronos_bolt.T5Config(**sizes, decoder_start_token_id=0, chronos_config=own)
        model, pipeline = (
            chronos_bolt.ChronosBoltModelForForecasting(config),
            chronos_bolt.ChronosBoltPipeline,
        )
    else:
        own |= {"output_patch_size": 4, "max_output_patches": 3, "use_arcsinh": True}
        own |= {"quantiles": [0.01, *_DECILES, 0.95]}
        config = chronos2.Chronos2CoreConfig(**sizes, chronos_config=own)
        model, pipeline = chronos2.Chronos2Model(config), chronos2.Chronos2Pipeline
    _randomized(model).save_pretrained(folder)
    return partial(chronos_answer, pipeline(model))


def _parts(**parts):
    return nn.ModuleDict(parts)


def _body(config, embedding):
    width, inner = config["hidden_size"], config["intermediate_size"]
    layers = [
        _parts(
            self_attn=_parts(**{f"{role}_proj": nn.Linear(width, width, role != "o") for role in "qkvo"}),
            ffn_layer=_parts(
                gate_proj=nn.Linear(width, inner, False),
                up_proj=nn.Linear(width, inner, False),
                down_proj=nn.Linear(inner, width, False),
            ),
            norm1=nn.LayerNorm(width),
            norm2=nn.LayerNorm(width),
        )
        for _ in range(config["num_hidden_layers"])
    ]
    return _parts(embed_layer=embedding, layers=nn.ModuleList(layers), norm=nn.LayerNorm(width))


def _attention(parts, x, heads):
    query, key, value = (parts[f"{role}_proj"](x).view(len(x), heads, -1).transpose(0, 1) for role in "qkv")
    half = query.shape[-1] // 2
    turn = torch.exp(1j * torch.outer(torch.arange(len(x)), 10000 ** -(torch.arange(half) / half)))
    query, key = (torch.complex(one[..., :half], one[..., half:]) * turn for one in (query, key))
    query, key = (torch.cat([one.real, one.imag], -1) for one in (query, key))
    mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
    return parts.o_proj(mixed.transpose(0, 1).reshape(x.shape))


def _gated(parts, x):
    return parts.down_proj(functional.silu(parts.gate_proj(x)) * parts.up_proj(x))


class _Timer(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.patch, self.heads = config["input_token_len"], config["num_attention_heads"]
        self.model = _body(config, _parts(emb=nn.Linear(self.patch, config["hidden_size"], False)))
        self.lm_heads = nn.ModuleList([nn.Linear(config["hidden_size"], self.patch, False)])

    def answer(self, history, horizon, levels=(), **_):
        fresh = torch.tensor(history[-(len(history) // self.patch * self.patch) :]).float()
        scaled, found = [], []
        while len(found) * self.patch < horizon:
            scaled.append(functional.pad((fresh - fresh.mean()) / fresh.std(), (-len(fresh) % self.patch, 0)))
            x = self.model.embed_layer.emb(torch.cat(scaled).view(-1, self.patch))
            for layer in self.model.layers:
                x = layer.norm1(x + _attention(layer.self_attn, x, self.heads))
                x = layer.norm2(x + _gated(layer.ffn_layer, x))
            fresh = self.lm_heads[0](self.model.norm(x[-1])) * fresh.std() + fresh.mean()
            found.append(fresh)
        return torch.cat(found)[None, :horizon].numpy()


class _Sundial(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.patch, self.heads = config["input_token_len"], config["num_attention_heads"]
        self.points, self.steps = config["output_token_lens"][0], config["num_sampling_steps"]
        width, inner = config["hidden_size"], config["intermediate_size"]

        def twice(inputs):
            return nn.Sequential(nn.Linear(inputs, width), nn.SiLU(), nn.Linear(width, width))

        def steering(count):
            return nn.Sequential(nn.SiLU(), nn.Linear(width, count * width))

        embedding = _parts(
            hidden_layer=nn.Linear(2 * self.patch, inner),
            output_layer=nn.Linear(inner, width),
            residual_layer=nn.Linear(2 * self.patch, width),
        )
        blocks = [
            _parts(in_ln=nn.LayerNorm(width, 1e-6), mlp=twice(width), adaLN_modulation=steering(3))
            for _ in range(config["flow_loss_depth"])
        ]
        net = _parts(
            time_embed=_parts(mlp=twice(256)),
            cond_embed=nn.Linear(width, width),
            input_proj=nn.Linear(self.points, width),
            res_blocks=nn.ModuleList(blocks),
            final_layer=_parts(linear=nn.Linear(width, self.points), adaLN_modulation=steering(2)),
        )
        self.model, self.flow_loss = _body(config, embedding), _parts(net=net)

    def answer(self, history, horizon, levels=(), samples=20, seed=0):
        source, spread = noise_source(history, seed), history.std() + 1e-5
        points, found = torch.tensor((history - history.mean()) / spread).float(), []
        while len(found) * self.points < horizon:
            padded = (functional.pad(one, (-len(one) % self.patch, 0)) for one in (points, points * 0 + 1))
            x, parts = torch.cat([one.view(-1, self.patch) for one in padded], 1), self.model.embed_layer
            x = parts.output_layer(functional.silu(parts.hidden_layer(x))) + parts.residual_layer(x)
            for layer in self.model.layers:
                x = x + _attention(layer.self_attn, layer.norm1(x), self.heads)
                x = x + _gated(layer.ffn_layer, layer.norm2(x))
            noise = torch.from_numpy(source.standard_normal((samples, self.points), np.float32))
            found.append(self._flow(self.model.norm(x[-1]), noise))
            points = torch.cat([points, found[-1].median(0).values])
        paths = torch.cat(found, 1)[:, :horizon].numpy()
        return np.quantile(paths, [0.5, *levels], axis=0) * spread + history.mean()

    def _flow(self, last, noise):
        net, paths = self.flow_loss.net, noise
        for step in range(self.steps):
            angles = 1000 * step / self.steps * 10000 ** -(torch.arange(128) / 128)
            by = net.time_embed.mlp(torch.cat([angles.cos(), angles.sin()])) + net.cond_embed(last)
            x = net.input_proj(paths)
            for block in net.res_blocks:
                shift, scale, gate = block.adaLN_modulation(by).chunk(3)
                x = x + gate * block.mlp(block.in_ln(x) * (1 + scale) + shift)
            shift, scale = net.final_layer.adaLN_modulation(by).chunk(2)
            x = functional.layer_norm(x, x.shape[1:], eps=1e-6) * (1 + scale) + shift
            paths = paths + (net.final_layer.linear(x) - noise) / self.steps
        return paths
