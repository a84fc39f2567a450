"""What each task should give, worked out with `transformers`, one row at a time and by brute force."""

import unicodedata

import numpy as np
import torch
import transformers
from seqeval.metrics.sequence_labeling import get_entities
from tokenizers.pre_tokenizers import BertPreTokenizer

from support.models import TASKS

_BERT_WORDS = BertPreTokenizer()


class Reference:
    def __init__(self, model, task, max_length=512, stride=None):
        self.task, self.max_length = task, max_length
        self.stride = max_length // 4 if stride is None else stride
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(model)
        self.model = getattr(transformers, TASKS[task][0]).from_pretrained(model, dtype=torch.float32).eval()

    def __call__(self, row):
        with torch.inference_mode():
            return getattr(self, f"_{self.task}")(**row)

    def _run(self, *texts, truncation=True, **options):
        """The model's output for each window, and the tokenizer's."""
        encoded = self.tokenizer(
            *([text] for text in texts), truncation=truncation, max_length=self.max_length, **options
        )
        names = [name for name in ("input_ids", "token_type_ids") if name in encoded]
        outputs = [
            self.model(**{name: torch.tensor([encoded[name][window]]) for name in names})
            for window in range(len(encoded["input_ids"]))
        ]
        return outputs, encoded

    def _embed(self, text):
        return self._run(text)[0][0].last_hidden_state[0].mean(0).numpy()

    def _classify(self, text):
        shares = self._run(text)[0][0].logits[0].softmax(0)
        return [{"label": self.model.config.id2label[int(shares.argmax())], "score": float(shares.max())}]

    def _rerank(self, query, text):
        return float(self._run(query, text)[0][0].logits[0, 0].sigmoid())

    def _ner(self, text=None, tokens=None):
        outputs, encoded = self._run(
            text if tokens is None else tokens,
            is_split_into_words=tokens is not None,
            stride=self.stride,
            return_overflowing_tokens=True,
        )
        seen, first = (
            {},
            0,
        )  # for each token of the text, the view from the window in which it is most central
        for output, window in zip(outputs, encoded.encodings, strict=True):
            places = [at for at, part in enumerate(window.sequence_ids) if part == 0]
            for nth, at in enumerate(places):
                margin = min(nth, len(places) - 1 - nth)
                if first + nth not in seen or margin > seen[first + nth][0]:
                    shares = output.logits[0, at].softmax(0)
                    seen[first + nth] = (margin, window.word_ids[at], window.offsets[at], shares)
            first += len(places) - self.stride
        words, numbers = {}, [view[1] for view in seen.values()]
        if tokens is None:
            offsets = [view[2] for view in seen.values()]
            numbers = word_numbers(self.tokenizer, text, numbers, offsets)
            joins_marks = len(set(self.tokenizer("(a", add_special_tokens=False).word_ids())) == 1
            if joins_marks:
                numbers = split_at_marks(text, numbers, offsets)
        for word, (_, _, (start, end), shares) in zip(numbers, seen.values(), strict=True):
            tag = self.model.config.id2label[int(shares.argmax())]
            words.setdefault(word, [tag, float(shares.max()), start, end])[3] = end
        if tokens is None:
            words = [[tag, score, *_strip(text, start, end)] for tag, score, start, end in words.values()]
            words = [word for word in words if word[2] < word[3]]
            if joins_marks:
                words = [[tag, score, *_unmarked(text, start, end)] for tag, score, start, end in words]
        else:
            words = [[tag, score, at, at + 1] for at, (tag, score, _, _) in words.items()]
        entities = []
        for label, first, last in get_entities([word[0] for word in words]):
            start, end = words[first][2], words[last][3]
            covered = text[start:end] if tokens is None else " ".join(tokens[start:end])
            score = np.mean([word[1] for word in words[first : last + 1]])
            entities.append({"label": label, "text": covered, "start": start, "end": end, "score": score})
        return entities

    def _qa(self, question, context, allow_no_answer=False):
        outputs, encoded = self._run(
            question, context, truncation="only_second", stride=self.stride, return_overflowing_tokens=True
        )
        best, empty = (0.0, 0, 0), []
        for output, window in zip(outputs, encoded.encodings, strict=True):
            places, offsets = [at for at, part in enumerate(window.sequence_ids) if part == 1], window.offsets
            (no_start, *starts), (no_end, *ends) = (
                logits[0, [0, *places]].double().softmax(0).tolist()
                for logits in (output.start_logits, output.end_logits)
            )
            empty.append(no_start * no_end)
            for i in range(len(places)):
                for j in range(i, min(i + 30, len(places))):
                    if starts[i] * ends[j] > best[0]:
                        best = (starts[i] * ends[j], offsets[places[i]][0], offsets[places[j]][1])
        if allow_no_answer and best[0] <= min(empty):
            return None
        start, end = _strip(context, *best[1:])
        return {"text": context[start:end], "start": start, "end": end, "score": best[0]}


def word_numbers(tokenizer, text, word_ids, offsets):
    """The tokenizer's words; but where it splits only at spaces, Chinese and Japanese split at each token."""
    if type(tokenizer.backend_tokenizer.model).__name__ != "Unigram":
        return word_ids
    numbers = []
    for at, (start, _) in enumerate(offsets):
        names = [unicodedata.name(letter, "") for letter in text[start - 1 : start + 1]]
        unspaced = any(name.startswith(("CJK", "HIRAGANA", "IDEOGRAPHIC FULL STOP")) for name in names)
        new = at and (word_ids[at] != word_ids[at - 1] or (unspaced and start >= offsets[at - 1][1]))
        numbers.append(numbers[-1] + new if numbers else 0)
    return numbers


def _is_mark(character):
    return len(_BERT_WORDS.pre_tokenize_str(f"a{character}a")) == 3


def split_at_marks(text, word_ids, offsets):
    """A word also ends between two tokens where there is a mark, or white space that is not its own."""
    numbers = [0] * bool(word_ids)
    for at in range(1, len(offsets)):
        (start, end), new = offsets[at], word_ids[at] != word_ids[at - 1]
        if 0 < offsets[at - 1][1] <= start < end:
            left, right = text[start - 1 : start + 1]
            new |= right.isspace() or (not left.isspace() and (_is_mark(left) or _is_mark(right)))
        numbers.append(numbers[-1] + new)
    return numbers


def _unmarked(text, start, end):
    if _is_mark(text[start]) and _is_mark(text[end - 1]):
        return start, end
    kept = [at for at in range(start, end) if not _is_mark(text[at])]
    return kept[0], kept[-1] + 1


def _strip(text, start, end):
    span = text[start:end]
    start += len(span) - len(span.lstrip())
    return start, start + len(span.strip())


def assert_same(got, wanted, where=""):
    """The same labels and spans, and numbers that differ only by rounding."""
    if isinstance(wanted, np.ndarray):
        got = np.asarray(got)
        assert got @ wanted / np.linalg.norm(got) / np.linalg.norm(wanted) >= 0.99999, where
        np.testing.assert_allclose(got, wanted, atol=2e-4 * np.abs(wanted).max(), err_msg=where)
    elif isinstance(wanted, dict):
        assert list(got) == list(wanted), where
        for key in wanted:
            assert_same(got[key], wanted[key], f"{where}.{key}")
    elif isinstance(wanted, list):
        assert len(got) == len(wanted), where
        for at, pair in enumerate(zip(got, wanted, strict=True)):
            assert_same(*pair, f"{where}[{at}]")
    elif isinstance(wanted, float):
        assert abs(got - wanted) <= 1e-4, f"{where}: {got} is not {wanted}"
    else:
        assert got == wanted, f"{where}: {got!r} is not {wanted!r}"
