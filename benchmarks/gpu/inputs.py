"""Random models, a tokenizer and made-up data, for `check.py`."""

import json
import random
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import tokenizers
import transformers

MAX_LENGTH = 64
_SPECIAL = {"pad": "[PAD]", "unk": "[UNK]", "cls": "[CLS]", "sep": "[SEP]", "mask": "[MASK]"}
_WORDS = [f"w{number}" for number in range(30_000)]
_LABELS = {
    "classify": ["contradiction", "neutral", "entailment"],  # so that it does zero-shot too
    "ner": ["O", "B-PER", "I-PER"],
    "rerank": ["relevant"],
}
_CLASSES = {
    "embed": "AutoModel",
    "classify": "AutoModelForSequenceClassification",
    "rerank": "AutoModelForSequenceClassification",
    "ner": "AutoModelForTokenClassification",
    "qa": "AutoModelForQuestionAnswering",
    "fill-mask": "AutoModelForMaskedLM",
}
# GPT-2's matrices are stored transposed, and DeBERTa reads one of its tables whole.
OTHERS = {
    "gpt2": {"bos_token_id": 2, "eos_token_id": 3},
    "deberta-v2": {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]},
}


def make_all(folder: Path, small: bool) -> None:
    """The models are large enough that holding their weights would pass a streamed job's budget."""
    transformers.utils.logging.set_verbosity_error()
    transformers.utils.logging.disable_progress_bar()
    tokenizer, (width, layers) = _tokenizer(), (256, 1) if small else (768, 4)
    sizes = {"hidden_size": width, "num_hidden_layers": layers, "num_attention_heads": width // 64}
    sizes |= {"intermediate_size": 4 * width, "vocab_size": len(tokenizer), "pad_token_id": 0}
    sizes |= {"max_position_embeddings": 512, "initializer_range": 0.05}
    kinds = [(task, "bert", task) for task in _CLASSES] + [(kind, kind, "embed") for kind in OTHERS]
    for name, kind, task in kinds:
        labels = {"id2label": dict(enumerate(_LABELS[task]))} if task in _LABELS else {}
        config = transformers.AutoConfig.for_model(kind, **sizes, **labels, **OTHERS.get(kind, {}))
        transformers.set_seed(0)
        getattr(transformers, _CLASSES[task]).from_config(config).save_pretrained(folder / "models" / name)
        tokenizer.save_pretrained(folder / "models" / name)
    _make_data(folder)


def _tokenizer() -> Any:
    vocabulary = {word: number for number, word in enumerate([*_SPECIAL.values(), *_WORDS])}
    made = tokenizers.Tokenizer(tokenizers.models.WordPiece(vocabulary, unk_token="[UNK]"))
    made.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    made.decoder = tokenizers.decoders.WordPiece()
    made.post_processor = tokenizers.processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    special = {f"{role}_token": token for role, token in _SPECIAL.items()}
    names = ["input_ids", "token_type_ids", "attention_mask"]
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=made, model_max_length=MAX_LENGTH, model_input_names=names, **special
    )


def _make_data(folder: Path) -> None:
    chance = random.Random(0)
    # Batches of several shapes, with the longest input among them.
    made = [chance.choices(_WORDS[:300] + _WORDS[-20:], k=count) for count in [5, 12, 12, 20] * 5 + [80]]
    texts = [" ".join(words) for words in made]
    _write(folder / "texts.jsonl", ({"text": text} for text in texts))
    _write(folder / "fill-mask.jsonl", ({"text": f"w1 [MASK] {text}"} for text in texts))
    _write(folder / "rerank.jsonl", ({"query": "w1 w2", "text": text} for text in texts))
    _write(folder / "classify.jsonl", ({"text": text, "label": "abc"[len(text) % 3]} for text in texts))
    tags = [["B-PER" if word.endswith("1") else "O" for word in words] for words in made]
    _write(folder / "ner.jsonl", ({"tokens": one, "tags": own} for one, own in zip(made, tags, strict=True)))
    answers = [{"text": [words[1]], "answer_start": [len(words[0]) + 1]} for words in made]
    _write(
        folder / "qa.jsonl",
        (
            {"question": "w1 w2", "context": one, "answers": own}
            for one, own in zip(texts, answers, strict=True)
        ),
    )


def _write(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
