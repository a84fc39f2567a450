"""Which backend runs a model: the encoder where it can, and `transformers` for the rest."""

from memfit.backends.backend import Backend
from memfit.backends.encoder.backend import EncoderBackend
from memfit.backends.encoder.costs import EncoderCosts
from memfit.backends.vectors import VectorsBackend
from memfit.errors import InputError
from memfit.extras import require_extra
from memfit.models.architectures import describe_encoder
from memfit.models.architectures.spec import EncoderSpec, ModelShape
from memfit.models.model import Model
from memfit.models.vectors import VectorsSpec, describe_vectors


def describe_model(model: Model, device: str) -> ModelShape:
    spec = describe_vectors(model.config) or (describe_encoder(model.config) if device == "cpu" else None)
    _refuse_own_code(model, spec.stands_for_code if isinstance(spec, EncoderSpec) else None)
    if spec:
        return spec
    model_type = model.config.optional("model_type", str)
    require_extra("torch", f"a model of the type {model_type!r}" if device == "cpu" else "--device cuda")
    from memfit.backends.transformers.backend import describe_shape

    return describe_shape(model)


def _refuse_own_code(model: Model, known: str | None) -> None:
    """A model's own code may compute anything, whatever family it names, unless an adapter stands for it."""
    for auto_class, target in (model.config.optional("auto_map", dict) or {}).items():
        module = str(target).rpartition("--")[2].rpartition(".")[0]  # from [repository--]module.Class
        if auto_class.startswith("AutoModel") and module != known:
            raise InputError(
                f"{model.config.path}: the model needs its own code (auto_map), which memfit never runs"
            )


def make_backend(
    model: Model, task: str, max_length: int, device: str, dtype: str, device_budget: str | int | None
) -> Backend:
    if isinstance(model.spec, EncoderSpec):
        return EncoderBackend(model, EncoderCosts(model.spec, max_length, int8=dtype == "int8"), task)
    if dtype == "int8":
        raise InputError(
            f"--dtype int8 is for the families that memfit's own encoder runs, and {model.name} is not "
            "one of them: leave the flag out"
        )
    if isinstance(model.spec, VectorsSpec):
        return VectorsBackend(model)
    from memfit.backends.transformers.backend import TransformersBackend

    return TransformersBackend(model, task, max_length, device, dtype, device_budget)
