"""Models with random weights and a real tokenizer, for every family and head."""

import shutil
from pathlib import Path

# Each family's published model. Only its small files are downloaded.
FAMILIES = {
    "bert": "google-bert/bert-base-cased",
    "distilbert": "distilbert/distilbert-base-uncased",
    "roberta": "FacebookAI/roberta-base",
    "xlm-roberta": "FacebookAI/xlm-roberta-base",
    "mpnet": "sentence-transformers/all-mpnet-base-v2",
}
# These have no adapter.
_OTHER_FAMILIES = {
    "albert": "albert/albert-base-v2",
    "gpt2": "distilbert/distilgpt2",
    "t5": "google-t5/t5-small",
}
TASKS = {
    "embed": ("AutoModel", None),
    "classify": ("AutoModelForSequenceClassification", ["billing", "delivery", "other"]),
    "ner": ("AutoModelForTokenClassification", ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]),
    "qa": ("AutoModelForQuestionAnswering", None),
    "rerank": ("AutoModelForSequenceClassification", ["relevance"]),
}
_TOKENIZER_FILES = ["tokenizer*.json", "special_tokens_map.json", "vocab.*", "merges.txt"]


def read_model(folder):
    from memfit.backends.choice import describe_model
    from memfit.models.model import Model

    return Model(folder, None, lambda model: describe_model(model, "cpu"))


def tokenizer_folder(name):
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(name, allow_patterns=["config.json", *_TOKENIZER_FILES]))


def make_model(folder, family, task, *, hidden=32, layers=2, heads=4, dtype=None, shard=None, **settings):
    import torch
    import transformers

    source = tokenizer_folder((FAMILIES | _OTHER_FAMILIES)[family])
    config = transformers.AutoConfig.from_pretrained(source)
    config.update({"hidden_size": hidden, "num_hidden_layers": layers, "num_attention_heads": heads})
    config.update({"hidden_dim" if family == "distilbert" else "intermediate_size": 4 * hidden, **settings})
    auto_class, labels = (TASKS | {"fill-mask": ("AutoModelForMaskedLM", None)})[task]
    if labels and "id2label" not in settings:
        config.id2label = dict(enumerate(labels))
    torch.manual_seed(0)
    model = getattr(transformers, auto_class).from_config(config)
    with torch.no_grad():
        # The usual start has zero biases and near-uniform attention, which would hide most mistakes.
        for name, values in model.named_parameters():
            spread = 0.1 if values.ndim == 1 else 1.0 if "embeddings" in name or "relative" in name else None
            values.add_(torch.randn_like(values) * (spread or values.shape[1] ** -0.5))
    if dtype:
        model.to(getattr(torch, dtype))
    model.save_pretrained(folder, **({"max_shard_size": shard} if shard else {}))
    for pattern in _TOKENIZER_FILES:
        for path in source.glob(pattern):
            shutil.copyfile(path, Path(folder) / path.name)
    return Path(folder)


class Zoo:
    """Makes each model once."""

    def __init__(self, root):
        self._root, self._made = Path(root), {}

    def __call__(self, family="bert", task="embed", **options):
        key = (family, task, repr(sorted(options.items())))
        if key not in self._made:
            folder = self._root / f"{family}-{task}-{len(self._made)}"
            self._made[key] = make_model(folder, family, task, **options)
        return self._made[key]
