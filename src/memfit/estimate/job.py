"""`estimate`: the peak memory of an ordinary `transformers` job, from its model's config and headers."""

import json
import tempfile
from collections.abc import Mapping
from dataclasses import fields, replace
from pathlib import Path

from memfit.errors import DoesNotFit, InputError, MemfitError
from memfit.estimate import plot
from memfit.estimate.options import EstimateOptions
from memfit.estimate.own_job import refuse_frozen, suggest_own_job
from memfit.estimate.result import Estimate
from memfit.job.children import ask_child
from memfit.job.extras import require_extra
from memfit.job.plots import check_plot
from memfit.memory.limits import available_bytes
from memfit.memory.sizes import format_size, parse_size
from memfit.models.folder import WEIGHTS_INDEX, ModelFolder
from memfit.models.forecasting import refuse_forecaster
from memfit.models.sentence_modules import read_modules
from memfit.runtime.torch.tracing.job import TorchJob

_ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",  # the files are here already
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "PYTHONWARNINGS": "ignore",
    "TRANSFORMERS_VERBOSITY": "error",
    "TORCH_LOGS": "-all",
}
_CUDA_NOTE = (
    "the CUDA figures have not been checked on a GPU; the sizes of the CUDA context and of CUDA's "
    "libraries on the host are rough"
)
_ADAPTER_NOTE = (
    "this estimate is for the merged model; unmerged, peft also holds the adapter and its activations"
)
# --verify ends its child once less than this share of what was available is left.
_LAST_SHARE = 0.1


def run_estimate(options: EstimateOptions) -> Estimate:
    require_extra("torch", "estimate", *(["peft"] if options.lora_rank else []))
    picture = None if options.plot is None else check_plot(options.plot)
    budgets = [
        _budget(options.budget, "--budget", available_bytes()),
        _budget(options.device_budget, "--device-budget"),
    ]
    model = _ModelFiles(options.model, options.revision, options.subfolder)
    if options.verify and model.config_path.name != "config.json":
        raise InputError(f"--verify runs a model's own config.json, not {options.model}: name its folder")
    if options.verify and not model.weight_names:
        model.folder.weight_files(model.subfolder)  # which says what is missing
    given = vars(options)
    request = {
        "config_path": str(model.config_path),
        "options": {one.name: given[one.name] for one in fields(TorchJob) if one.name in given},
        "embeds": model.embeds,
        "budgets": budgets,
        "curves": options.plot is not None,
        "verifies": options.verify,
    }
    with tempfile.NamedTemporaryFile("w") as stored:  # the headers may be too long for a command line
        request["stored_path"] = stored.name if model.has_weights else None
        paths = model.folder.local_weights(model.weight_names)
        facts = [model.headers(), list(map(str, paths)), model.config.values]
        print(json.dumps(facts), file=stored, flush=True)
        answer = ask_child("memfit.estimate.estimator", request, _environment(options))
    curves = answer.pop("curves", None)
    estimate = Estimate(**answer)
    if model.folder.is_adapter:
        estimate.notes.append(_ADAPTER_NOTE)
    if estimate.device:
        estimate.notes.insert(0, _CUDA_NOTE)
    if estimate.suggestions is not None and not estimate.fits and budgets[0]:
        estimate.suggestions.extend(suggest_own_job(options, estimate.job, budgets[0]))
    if options.verify:
        estimate = _verified(estimate, model, _environment(options))
    if picture and curves:
        plot.draw(picture, options.model, estimate, curves, budgets[bool(estimate.device)])
    return estimate


def _budget(size: object, flag: str, percent_of: int | None = None) -> int | None:
    return None if size is None else parse_size(size, flag, percent_of=percent_of)


def _environment(options: EstimateOptions) -> dict[str, str]:
    return _ENVIRONMENT | ({"MALLOC_MMAP_THRESHOLD_": "65536"} if options.malloc == "fixed" else {})


class _ModelFiles:
    """A model's config, which may be named by itself, and its weights if it has any."""

    def __init__(self, model: str | Path, revision: str | None, subfolder: str | None) -> None:
        path, name = Path(model).expanduser(), "config.json"
        if path.is_file():
            model, name = path.parent, path.name
        small_files = ("config.json", "modules.json", WEIGHTS_INDEX)
        self.folder = ModelFolder(model, revision, small_files, subfolder=subfolder)
        modules = read_modules(self.folder) if name == "config.json" else []
        if name == "config.json":
            refuse_frozen(self.folder, modules)
        self.embeds = any(module.kind == "Pooling" for module in modules)
        self.subfolder = modules[0].subfolder if modules else ""
        self.folder.fetch_settings(self.subfolder, names=small_files)
        if name == "config.json":
            self.config = config = self.folder.config(self.subfolder)
        else:
            self.config = config = self.folder.settings(name, required=True)
        refuse_forecaster(self.folder.name, config)
        self.config_path = Path(str(config.path)).absolute()
        try:
            self.weight_names = self.folder.weight_files(self.subfolder) if name == "config.json" else []
        except InputError:
            self.weight_names = []
        if config.values.get("transformers_weights"):  # which makes transformers load some other file
            self.weight_names = []
        beside = (self.config_path.parent.glob(pattern) for pattern in ("*.safetensors", "*model*.bin"))
        self.has_weights = name == "config.json" and bool(
            self.weight_names or self.folder.hub or any(map(any, beside))
        )

    def headers(self) -> Mapping[str, object] | None:
        return self.folder.tensor_shapes(self.subfolder) if self.weight_names else None


def _verified(estimate: Estimate, model: _ModelFiles, environment: dict[str, str]) -> Estimate:
    available = available_bytes()
    if available is None:
        raise InputError("--verify needs Linux, where it can watch the job's memory: leave it out")
    if estimate.peak_bytes > (1 - _LAST_SHARE) * available:
        raise DoesNotFit(
            f"--verify would need about {format_size(estimate.peak_bytes)}, and only "
            f"{format_size(available)} is available here: leave it out, or verify a smaller job",
            estimate.safe_limit_bytes,
        )
    model.folder.fetch_weights(model.weight_names)

    def watch() -> None:
        if (available_bytes() or 0) < _LAST_SHARE * available:
            raise MemfitError(
                f"--verify stopped the job, which had taken most of the {format_size(available)} available; "
                f"the estimate was {format_size(estimate.peak_bytes)}"
            )

    request = {"folder": str((model.folder.root / model.subfolder).absolute()), "options": estimate.job}
    measured = ask_child("memfit.estimate.real_run", request, environment, watch)
    device = estimate.device and estimate.device | {"measured_reserved_bytes": measured["device_bytes"]}
    return replace(estimate, measured_peak_bytes=measured["peak_bytes"], device=device)
