"""Which backend runs a model: the encoder where it can, and `transformers` for the rest."""

from memfit.errors import InputError, spelled
from memfit.job.extras import require_extra
from memfit.models import keys
from memfit.models.families import describe_encoder
from memfit.models.families.spec import EncoderSpec, ModelShape
from memfit.models.model import Model
from memfit.models.vectors import VectorsSpec, describe_vectors
from memfit.runtime.backend import Backend
from memfit.runtime.encoder.backend import EncoderBackend
from memfit.runtime.encoder.footprint import EncoderCosts
from memfit.runtime.vectors import VectorsBackend
from memfit.tokenize.tokenizer_classes import is_built_here, named_class


def describe_model(model: Model, device: str) -> ModelShape:
    if vectors := describe_vectors(model.config):
        return vectors
    model_type = model.config.optional("model_type", str)
    tokenizer_class = named_class(model.settings("tokenizer_config.json"), model.config)
    spec = describe_encoder(model.config) if device == "cpu" else None
    if spec and is_built_here(tokenizer_class):
        keys.FAMILIES[str(model_type)].check(model.config)
        return spec
    keys.CONFIG.check(model.config)
    needing = f"a model of the type {model_type!r}" if device == "cpu" else "--device cuda"
    if spec:
        needing = f"a model whose tokenizer_class is {tokenizer_class}"
        model.rules.add("tokenizer's class is followed")
    require_extra("torch", needing)
    from memfit.runtime.torch.backend import describe_shape

    return describe_shape(model)


def make_backend(
    model: Model, task: str, max_length: int, device: str, dtype: str, device_budget: str | int | None
) -> Backend:
    if isinstance(model.spec, EncoderSpec):
        return EncoderBackend(model, EncoderCosts(model.spec, max_length, dtype), task)
    if dtype in ("int16", "int8"):
        raise InputError(
            f"{spelled('dtype')} {dtype} is for the families that memfit's own encoder runs, and "
            f"{model.name} is not one of them: leave it out"
        )
    if isinstance(model.spec, VectorsSpec):
        return VectorsBackend(model)
    from memfit.runtime.torch.backend import TransformersBackend

    return TransformersBackend(model, task, max_length, device, dtype, device_budget)
