"""`memfit.serve`."""

from collections.abc import Mapping, Sequence

from memfit.api.paths import AnyPath
from memfit.job.extras import require_extra
from memfit.memory.receipt import Receipt
from memfit.serve.options import ServeOptions


def serve(
    models: AnyPath | Sequence[AnyPath] | Mapping[str, AnyPath] = (),
    *,
    config: AnyPath | None = None,
    budget: str | int | None = None,
    threads: int | None = None,
    device: str | None = None,
    device_budget: str | int | None = None,
    revision: str | None = None,
    subfolder: str | None = None,
    task: str | None = None,
    dtype: str | None = None,
    max_length: int | None = None,
    stride: int | None = None,
    top_k: int | None = None,
    prompt: str | None = None,
    prompt_name: str | None = None,
    dimensions: int | None = None,
    pooling: str | None = None,
    raw_scores: bool = False,
    allow_no_answer: bool | None = None,
    labels: Sequence[str] | None = None,
    template: str | None = None,
    text_column: str | None = None,
    question_column: str | None = None,
    context_column: str | None = None,
    query_column: str | None = None,
    word_column: str | int | None = None,
    host: str | None = None,
    port: int | None = None,
    api_key: str | None = None,
    cors_allow_origin: str | Sequence[str] | None = None,
    max_workers: int | None = None,
    batch_wait_ms: float | None = None,
    preload: bool = False,
    dry_run: bool = False,
    rate: float | None = None,
    length: int | None = None,
    receipt: AnyPath | None = None,
    quiet: bool = False,
) -> Receipt:
    """Serve `models` over HTTP, as `memfit serve` does, until SIGTERM or Ctrl-C.

    A model is `"MODEL"` or `"NAME=MODEL"`; a mapping gives names too. The models run in processes of their
    own, which the budget covers whole. A keyword that is left out comes from `config`. Those of
    `predict` are for every model that takes them.
    """
    options = ServeOptions.parse(locals())
    require_extra("serve", "serving")
    from memfit.serve.job import run_serve

    return run_serve(options, whole_process=False)
