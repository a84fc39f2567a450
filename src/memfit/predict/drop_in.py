"""The methods that programs written for sentence-transformers and LangChain call on a model.

Each gives what that library gives. A keyword of theirs is followed, refused, or one that changes no result.
"""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, TypeVar

import numpy as np

from memfit.errors import InputError
from memfit.job.options import whole_number
from memfit.predict import matrices
from memfit.predict.options import LoadOptions
from memfit.predict.tasks.embed import Embed, normalize
from memfit.predict.tasks.prompted import PromptedTask
from memfit.predict.tasks.rerank import Rerank
from memfit.predict.tasks.task import Task

_Task = TypeVar("_Task", bound=Task)
Texts = str | Iterable[str]

# The budget decides the batches, and results are on the CPU in any case.
_NO_EFFECT = ("batch_size", "show_progress_bar", "chunk_size", "save_to_cpu")
_TEXTS_NAMES = ("inputs", "sentences")  # of the first argument, in sentence-transformers now and before


class DropInMethods(ABC):
    prompts: dict[str, str]
    _options: LoadOptions
    # Setting one of these changes sentence-transformers' results, and would do nothing here.
    _SETTINGS: ClassVar[Mapping[str, str]] = {
        "truncate_dim": "give truncate_dim to encode",
        "max_active_dims": "give max_active_dims to encode",
        "default_prompt_name": "give prompt_name to memfit.load",
        "activation_fn": "give activation_fn to rank",
        "similarity_fn_name": "it is read from the model's config_sentence_transformers.json",
    }

    @property
    @abstractmethod
    def dimension(self) -> int | None: ...

    @abstractmethod
    def _task(self, method: str) -> Task: ...

    @abstractmethod
    def _varied(self, task: Task, *, raw: bool = False, **changes: Any) -> Task: ...

    @abstractmethod
    def _run(self, task: Task, rows: Iterable[Any]) -> Iterator[Any]: ...

    def __setattr__(self, name: str, value: object) -> None:
        if name in self._SETTINGS:
            raise AttributeError(f"a Predictor's {name} cannot be set: {self._SETTINGS[name]}")
        super().__setattr__(name, value)

    def encode(
        self,
        texts: Texts | None = None,
        *,
        prompt: str | None = None,
        prompt_name: str | None = None,
        normalize_embeddings: bool = False,
        **options: Any,
    ) -> Any:
        """A float32 matrix with a row for each text, or a vector for one string.

        The other `options` are `SentenceTransformer.encode`'s: `truncate_dim`, `precision`,
        `convert_to_tensor` and `convert_to_numpy`. A sparse model gives torch's sparse tensors, and takes
        `SparseEncoder.encode`'s: `max_active_dims`, `convert_to_tensor` and `convert_to_sparse_tensor`.
        """
        task = self._encoder("encode")
        if texts is None:
            texts = next((options.pop(name) for name in _TEXTS_NAMES if name in options), None)
        if texts is None:
            raise InputError("encode takes a text, or a list of texts")
        route = options.pop("task", None)
        changes = self._prompting(task, prompt, prompt_name, route)
        rows = [texts] if isinstance(texts, str) else texts
        if isinstance(task, Embed):
            vectors = self._dense(task, rows, changes, normalize_embeddings, options)
        else:
            options |= {"normalize_embeddings": True} if normalize_embeddings else {}
            vectors = self._sparse(task, rows, changes, route, options)
        return vectors[0] if isinstance(texts, str) else vectors

    def encode_query(self, texts: Texts | None = None, **options: Any) -> Any:
        """`encode`, with the model's prompt, length and route for queries."""
        return self._encode_as("query", texts, options)

    def encode_document(self, texts: Texts | None = None, **options: Any) -> Any:
        """`encode`, with the model's prompt, length and route for documents."""
        return self._encode_as("document", texts, options)

    def _encode_as(self, route: str, texts: Texts | None, options: dict[str, Any]) -> Any:
        self._encoder(f"encode_{route}")
        loaded_with_prompt = (self._options.prompt, self._options.prompt_name) != (None, None)
        has_own = (options.get("prompt"), options.get("prompt_name")) != (None, None)
        if not has_own and (self.prompts.get(route) or not loaded_with_prompt):
            options["prompt"] = self.prompts.get(route, "")
        return self.encode(texts, task=route, **options)

    def _prompting(
        self, task: PromptedTask, prompt: str | None, name: str | None, route: str | None
    ) -> dict[str, Any]:
        if route not in (None, "query", "document"):
            raise InputError(f'task takes "query" or "document", not {route!r}')
        changes: dict[str, Any] = {}
        if (prompt, name) != (None, None):
            changes = {"prompt": prompt, "prompt_name": name}
        elif (task.options.prompt, task.options.prompt_name) == (None, None):
            changes = {"prompt": self.prompts.get(task.own_settings.get("default_prompt_name", ""), "")}
        if route and (length := task.length_for(route)):
            if length > task.max_length and task.options.max_length is None:
                raise InputError(
                    f"the model's {route}_length is {length:,} tokens, and {task.max_length:,} were planned "
                    "for: give memfit.load a max_length"
                )
            changes["max_length"] = min(length, task.max_length)
        return changes

    def _dense(
        self, task: Embed, rows: Iterable[Any], changes: dict[str, Any], unit: bool, options: dict[str, Any]
    ) -> Any:
        cut, precision = options.pop("truncate_dim", None), options.pop("precision", None) or "float32"
        as_tensor, as_numpy = options.pop("convert_to_tensor", False), options.pop("convert_to_numpy", True)
        self._refuse_others("encode", options, output_value="sentence_embedding")
        quantize = matrices.quantizer(precision)
        width = task.column.dimensions
        if cut is not None:
            width = min(task.width, whole_number(1).check(cut, "truncate_dim"))
        # `dimensions` keeps a unit vector's length, and sentence-transformers' truncate_dim does not.
        if cut is not None or task.options.dimensions is None:
            changes["dimensions"] = task.width
        vectors = (vector[:width] for vector in self._whole(self._varied(task, **changes), rows))
        matrix = quantize(np.fromiter(map(normalize, vectors) if unit else vectors, (np.float32, (width,))))
        if as_numpy and not as_tensor:
            return matrix
        tensor = matrices.torch_for("convert_to_tensor").from_numpy(matrix).to(self._options.device)
        return tensor if as_tensor else list(tensor)

    def _sparse(
        self,
        task: PromptedTask,
        rows: Iterable[Any],
        changes: dict[str, Any],
        route: str | None,
        options: dict[str, Any],
    ) -> Any:
        if (most := options.pop("max_active_dims", None)) is not None:
            changes["top_k"] = whole_number(1).check(most, "max_active_dims")
        as_one, as_sparse = (options.pop(f"convert_to_{kind}", True) for kind in ("tensor", "sparse_tensor"))
        self._refuse_others("encode", options)
        torch = matrices.torch_for("encode (unlike predict) with a sparse model")
        varied = self._varied(task, **changes)
        assert isinstance(varied, PromptedTask)
        varied.route = route or task.route
        tensor = matrices.sparse_tensor(torch, list(self._whole(varied, rows)), task.width)
        tensor = tensor if as_sparse else tensor.to_dense()
        return tensor if as_one else list(tensor)

    def similarity(self, first: Any, second: Any) -> Any:
        """Each of `first`'s vectors against each of `second`'s, by the measure that the model's files name.

        It is a torch tensor, as in sentence-transformers, if the program has imported torch; else an array.
        """
        return self._compare(first, second, pairwise=False)

    def similarity_pairwise(self, first: Any, second: Any) -> Any:
        """As `similarity`, for each vector and the one in the same place."""
        return self._compare(first, second, pairwise=True)

    def _compare(self, first: Any, second: Any, pairwise: bool) -> Any:
        task = self._encoder("similarity")
        measure = task.own_settings.get("similarity_fn_name", task.usual_similarity)
        scores = matrices.similarities(measure, first, second, pairwise)
        return sys.modules["torch"].from_numpy(scores) if "torch" in sys.modules else scores

    def get_embedding_dimension(self) -> int | None:
        return self.dimension

    get_sentence_embedding_dimension = get_embedding_dimension

    def rank(
        self,
        query: str,
        documents: Iterable[str],
        top_k: int | None = None,
        return_documents: bool = False,
        *,
        activation_fn: Callable[[Any], Any] | None = None,
        **options: Any,
    ) -> list[dict[str, Any]]:
        """The documents' places and scores, best first, as `{"corpus_id": 3, "score": 8.6}`.

        As in `CrossEncoder.rank`, a score is the logit after `activation_fn`, which takes a torch tensor; by
        default, after the activation that the model's files name.
        """
        task = self._task_of(Rerank, "rank", "rerank")
        self._refuse_others("rank", options)
        if isinstance(documents, str) or hasattr(documents, "columns"):
            raise InputError("rank takes a query, and then a list of texts")
        top_k = None if top_k is None else whole_number().check(top_k, "top_k")
        activate = activation_fn or task.saved_activation()
        texts = list(documents)
        pairs = ((query, text) for text in texts)
        logits = np.fromiter(self._whole(self._varied(task, raw=True), pairs), np.float32)
        given = matrices.torch_for("activation_fn").from_numpy(logits.copy()) if activation_fn else logits
        scores = activate(given).tolist()
        # Scores near 1 can round to the same number, and then the logits decide.
        order = sorted(range(len(texts)), key=lambda at: (-scores[at], -logits[at]))[:top_k]
        return [
            {"corpus_id": at, "score": scores[at], **({"text": texts[at]} if return_documents else {})}
            for at in order
        ]

    def embed_documents(self, texts: Sequence[str]) -> list[list[float]]:
        """For LangChain: vectors as lists, with the model's prompt for documents if it has one."""
        if isinstance(texts, str):
            raise InputError("embed_documents takes a list of texts: for one, call embed_query")
        return self._embed("document", texts)

    def embed_query(self, text: str) -> list[float]:
        """For LangChain: a vector as a list, with the model's prompt for queries if it has one."""
        return self._embed("query", [text])[0]

    async def aembed_documents(self, texts: Sequence[str]) -> list[list[float]]:
        from asyncio import to_thread

        return await to_thread(self.embed_documents, texts)

    async def aembed_query(self, text: str) -> list[float]:
        from asyncio import to_thread

        return await to_thread(self.embed_query, text)

    def _embed(self, route: str, texts: Sequence[str]) -> list[list[float]]:
        self._task_of(Embed, "LangChain's interface", "embed")
        lists: list[list[float]] = self.encode(
            texts, prompt=self.prompts.get(route) or None, task=route
        ).tolist()
        return lists

    def _encoder(self, method: str) -> PromptedTask:
        return self._task_of(PromptedTask, method, "embed or sparse")  # type: ignore[type-abstract]

    def _task_of(self, kind: type[_Task], method: str, names: str) -> _Task:
        if not isinstance(task := self._task(method), kind):
            raise InputError(
                f"{method} is for the task {names}, and this Predictor's is {task.name}: call predict, or "
                "give memfit.load another task"
            )
        return task

    def _whole(self, task: Task, rows: Iterable[Any]) -> Iterator[Any]:
        for number, result in enumerate(self._run(task, rows), 1):
            if result is None:
                raise InputError(
                    f"the input, row {number}, is null or has no token: leave it out, or call predict, which "
                    "gives None for it"
                )
            yield result

    def _refuse_others(self, method: str, options: Mapping[str, Any], **usual: object) -> None:
        device = self._options.device
        for name, value in options.items():
            if name in _NO_EFFECT or (name in usual and value == usual[name]):
                continue
            if name in ("device", "pool", "prompt", "prompt_name") and value is None:
                continue
            if name == "device" and {str(value), device} in ({device}, {"cuda", "cuda:0"}):
                continue
            fix = "give the device to memfit.load" if name == "device" else "leave it out"
            raise InputError(f"{method} does not support {name}={value!r:.60} for this model: {fix}")
