"""A frozen classifier: a linear layer over the vectors that `predict --task embed` gives."""

import json
from collections.abc import Callable, Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from memfit.errors import InputError
from memfit.memory.footprint import Parts
from memfit.memory.plan import Plan
from memfit.models import classifier
from memfit.models.classifier import HEAD, ClassifierSpec, read_classifier
from memfit.models.sentence_modules import own_settings, transformer_settings
from memfit.models.tagger import ENCODER
from memfit.models.vectors import VectorsSpec
from memfit.models.weights import Floats
from memfit.predict.options import TaskOptions
from memfit.predict.pipeline import RowResult
from memfit.predict.tasks.embed import Embed
from memfit.train.corpus import Corpus, MarkedTexts
from memfit.train.distributed.process_group import ProcessGroup
from memfit.train.distributed.rank import Rank
from memfit.train.frozen.cache import Vectors
from memfit.train.frozen.linear import LinearLearner, linear_floats, linear_parts
from memfit.train.frozen.method import Encoded
from memfit.train.learner import Learner
from memfit.train.method import SAMPLE_ROWS, copy_files, link_file
from memfit.train.options import Hyperparameters


class FrozenClassifying(Encoded):
    _task: Embed

    def __init__(self, job: Rank, hyper: Hyperparameters, group: ProcessGroup) -> None:
        super().__init__(job, hyper, group)
        model, self._earlier_files = self._open_model(job.options.device), []
        if isinstance(model.spec, VectorsSpec):
            raise InputError(
                f"{model.name} holds word vectors, which cannot train a classifier: name an encoder"
            )
        if earlier := read_classifier(model):
            model.modules = model.modules[:-1]
            if (
                job.options.labels is not None
                and [*job.options.labels][: len(earlier.labels)] != earlier.labels
            ):
                raise InputError(f"--labels must start with the classes of {model.name}, in their order")
            self.known_labels, self.is_multi_label = earlier.labels, earlier.multi_label
            self._earlier_files = model.folder.weight_files(HEAD)
            job.report.note(f"continuing from {model.name}, whose {len(earlier.labels):,} classes are kept")
        elif model.has_head("ForSequenceClassification") and not self.known_labels:
            job.report.note(
                f"only the encoder of {model.name} is used; --method finetune continues from its classifier"
            )
        options = TaskOptions(max_length=job.options.max_length)
        width = Embed(model, options).width  # whole, even where the model's files shorten its vectors
        task = Embed(model, TaskOptions(max_length=options.max_length, dimensions=width))
        task.weight_files += self._earlier_files
        self._take(task, width)

    @property
    def _shape(self) -> tuple[int, int]:
        return len(self._data.labels), self._width

    def _head_floats(self) -> int:
        return linear_floats(*self._shape)

    def _head_parts(self, threads: int) -> Parts:
        return linear_parts(*self._shape)

    def _with_more_threads(self, plan: Plan[Any]) -> Plan[Any]:
        return plan

    def _learner(self, vectors: Mapping[Corpus[Any], Vectors], is_trial: bool) -> Learner:
        data, folder = self._data, self._task.model.folder
        learner = LinearLearner(
            self._shape, data.goal.multi_label, self.hyper, data.training, vectors, self.group
        )
        if not is_trial:
            earlier = folder.fetch_weights(self._earlier_files)
            learner.start(lambda: chain.from_iterable(self._order.batches(0)), earlier)
        return learner

    def _unload(self) -> None:
        vars(self._task).pop("tokenizer", None)

    def _cache_names(self) -> list[object]:
        return [["texts", self._identity, self._max_length, *sorted(self.rules)]]

    def _sample_lengths(self) -> tuple[list[int], int]:
        corpus = self._data.training
        readings = (
            self._task.begin(self._fields(corpus[number]), 0) for number in corpus.sample(SAMPLE_ROWS)
        )
        lengths = [len(sequence.ids) for reading in readings for sequence, _ in reading.sequences()]
        return lengths, max(len(lengths), 1)

    def _fields(self, record: MarkedTexts) -> dict[str, Any]:
        return {"text": record.texts[0]}

    def _written(
        self, waves: Iterator[list[RowResult]], write: Callable[[Floats], None]
    ) -> Iterator[list[RowResult]]:
        for wave in waves:
            for finished in wave:  # under some tokenizers an empty text has no token, and so no vector
                write(np.zeros(self._width, np.float32) if finished.result is None else finished.result)
                if finished.truncated:
                    self.job.report.note(
                        f"texts of over {self._max_length:,} tokens are truncated, as in predict"
                    )
            yield wave

    def export(self, weights: Path, folder: Path) -> None:
        task, source, (classes, width) = self._task, self._task.model.folder, self._shape
        modules = [("Transformer", ENCODER)]
        copy_files(self._encoder_files(), folder / ENCODER)
        settings = transformer_settings(source, task.model.modules).values | {
            "max_seq_length": task.max_length
        }
        _write(folder / ENCODER / "sentence_bert_config.json", settings)

        def add(kind: str) -> Path:
            modules.append((kind, f"{ENCODER}/{len(modules)}_{kind}"))
            (place := folder / modules[-1][1]).mkdir()
            return place

        after = [module for module in task.model.modules[1:] if module.kind != "Dropout"]
        if not (after or task.takes_pooler):
            pooling = {"word_embedding_dimension": task.model.spec.hidden, "pooling_mode": list(task.pooling)}
            _write(add("Pooling") / "config.json", pooling)
        for module in after:
            own = (
                source.fetch_weights(source.weight_files(module.subfolder)) if module.kind == "Dense" else []
            )
            has_settings = module.kind != "Normalize"
            copy_files(
                [source.find("config.json", module.subfolder) if has_settings else None, *own],
                add(module.kind),
            )
        # With its own list of modules, the embedder can be named by itself.
        alone = [(kind, path.removeprefix(ENCODER).lstrip("/")) for kind, path in modules]
        kept = {key: value for key, value in own_settings(source).values.items() if "prompt" in key}
        for place, listed in (folder / ENCODER, alone), (folder, [*modules, ("Dense", HEAD)]):
            _write(place / classifier.OWN_SETTINGS, kept | {"__version__": {}})
            _write(place / classifier.MODULES, [_module(at, *one) for at, one in enumerate(listed)])

        (folder / HEAD).mkdir()
        link_file(weights, folder / HEAD / "model.safetensors")
        dense = {"in_features": width, "out_features": classes, "bias": True}
        _write(
            folder / HEAD / "config.json", dense | {"activation_function": "torch.nn.modules.linear.Identity"}
        )
        spec = ClassifierSpec(self._data.labels, self._data.goal.multi_label)
        _write(folder / classifier.SETTINGS, spec.as_json())
        source.check_unchanged()  # the copy must be of the encoder that gave the vectors


def _module(number: int, kind: str, path: str) -> dict[str, Any]:
    return {"idx": number, "name": str(number), "path": path, "type": f"sentence_transformers.models.{kind}"}


def _write(path: Path, value: object) -> None:
    path.write_text(json.dumps(value, indent=1) + "\n")
