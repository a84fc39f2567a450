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
    if any(name.startswith("AutoModel") for name in model.config.optional("auto_map", dict) or ()):
        # Its own code may compute anything, whatever family the config names.
        raise InputError(
            f"{model.config.path}: the model needs its own code (auto_map), which memfit never runs"
        )
    if vectors := describe_vectors(model.config):
        return vectors
    if device == "cpu" and (spec := describe_encoder(model.config)):
        return spec
    model_type = model.config.optional("model_type", str)
    require_extra("torch", f"a model of the type {model_type!r}" if device == "cpu" else "--device cuda")
    from memfit.backends.transformers.backend import describe_shape

    return describe_shape(model)


def make_backend(
    model: Model, task: str, max_length: int, device: str, dtype: str, device_budget: str | int | None
) -> Backend:
    if isinstance(model.spec, VectorsSpec):
        return VectorsBackend(model)
    if isinstance(model.spec, EncoderSpec):
        return EncoderBackend(model, EncoderCosts(model.spec, max_length))
    from memfit.backends.transformers.backend import TransformersBackend

    return TransformersBackend(model, task, max_length, device, dtype, device_budget)
