"""Builds a model's tokenizer from its files, to give the tokens that `transformers` gives."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from memfit.errors import InputError
from memfit.models.architectures.spec import EncoderSpec
from memfit.models.model import Model
from memfit.models.settings import Settings
from memfit.text.compact import CompactTokenizer, front_of, is_unigram
from memfit.text.tokenizer_cost import TokenizerCost, compact_cost, tokenizer_cost, unigram_cost
from memfit.text.tokenizer_folder import TokenizerFolder
from memfit.text.unigram_file import UnigramFile, survey_unigram

_ROLES = ("unk_token", "sep_token", "pad_token", "cls_token", "mask_token", "bos_token", "eos_token")
_SQUARE = dict(zip(_ROLES, ("[UNK]", "[SEP]", "[PAD]", "[CLS]", "[MASK]"), strict=False))
_ANGLE = dict(zip(_ROLES, ("<unk>", "</s>", "<pad>", "<s>", "<mask>", "<s>", "</s>"), strict=True))

# transformers' tokenizer classes: the kind of pipeline that each builds, and its special tokens.
_CLASSES = {
    "BertTokenizer": ("wordpiece", _SQUARE),
    "DistilBertTokenizer": ("wordpiece", _SQUARE),
    "MPNetTokenizer": ("wordpiece", _ANGLE | {"unk_token": "[UNK]"}),
    "RobertaTokenizer": ("byte-level", _ANGLE),
    "XLMRobertaTokenizer": ("sentencepiece", _ANGLE),
    "GPT2Tokenizer": ("byte-level", dict.fromkeys(("unk_token", "bos_token", "eos_token"), "<|endoftext|>")),
    "T5Tokenizer": ("sentencepiece", {"unk_token": "<unk>", "pad_token": "<pad>", "eos_token": "</s>"}),
    "AlbertTokenizer": ("sentencepiece", _SQUARE | {"unk_token": "<unk>", "pad_token": "<pad>"}),
    "DebertaTokenizer": ("", _SQUARE),
    "DebertaV2Tokenizer": ("", _SQUARE),
}
_ALIASES = {
    **dict.fromkeys(("ConvBert", "Electra", "LayoutLM", "MobileBert", "SqueezeBert"), "BertTokenizer"),
    **dict.fromkeys(("Bart", "Longformer"), "RobertaTokenizer"),
}
_WITH_TOKEN_TYPES = ("BertTokenizer", "DebertaTokenizer", "DebertaV2Tokenizer")
_VOCABULARY_FILES = {"wordpiece": ("vocab.txt",), "byte-level": ("vocab.json", "merges.txt")}
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


class TokenizerFiles:
    """Which files a tokenizer comes from. Making this loads nothing large; `build` does."""

    def __init__(self, model: Model | TokenizerFolder) -> None:
        self._model = model
        self.config = model.settings("tokenizer_config.json")
        self._special_map = model.settings("special_tokens_map.json")
        self._added = model.settings("added_tokens.json")
        named = self.config.get("tokenizer_class", model.config.get("tokenizer_class", ""))
        if isinstance(model, Model):
            usual = model.spec.tokenizer_class if isinstance(model.spec, EncoderSpec) else ""
            self._max_tokens, self.needs_transformers = model.spec.max_tokens, not usual
        else:
            usual, self._max_tokens, self.needs_transformers = model.usual_class, model.max_tokens, False
        self._class = (named or usual or "tokenizer").removesuffix("Fast")
        self._class = _ALIASES.get(self._class.removesuffix("Tokenizer"), self._class)
        # An encoder's own table of token types says whether it takes them.
        inputs = self.config.optional("model_input_names", list)
        listed = self._class in _WITH_TOKEN_TYPES if inputs is None else "token_type_ids" in inputs
        self.gives_token_types = listed or isinstance(model, Model)
        self._kind, self._defaults = _CLASSES.get(self._class, ("", {}))
        self.paths = self._find_vocabulary()

    def _find_vocabulary(self) -> list[Path]:
        if whole := self._model.find("tokenizer.json"):
            return [whole]
        kind = self._kind
        if self.needs_transformers:
            kind = "wordpiece" if self._model.find("vocab.txt") else "byte-level"
        paths = [self._model.find(name) for name in _VOCABULARY_FILES.get(kind, ())]
        if not paths or None in paths:
            raise InputError(
                f"{self._model.name} has no tokenizer.json, nor a vocabulary that memfit can build its "
                f"{self._class} from: write one with "
                "`AutoTokenizer.from_pretrained(...).save_pretrained(FOLDER)`"
            )
        return [path for path in paths if path]

    @cached_property
    def _compact(self) -> UnigramFile | None:
        """The file, if a `CompactTokenizer` gives exactly its tokens."""
        if self.needs_transformers or self.paths[0].name != "tokenizer.json":
            return None
        if (file := survey_unigram(self.paths[0])) is None:
            return None
        by_class = self._kind == "sentencepiece"
        if not (self.config.get("add_prefix_space", True) if by_class else file.splits_as_usual):
            return None
        added = [*_listed_tokens(self.config, self._added), *self._specials()]
        return file if all(file.takes_as_added(token.content) for token in added) else None

    def cost(self, *, compact: bool = True) -> TokenizerCost:
        """Without `compact`, `tokenizers` does it all: faster, and perhaps ten times as large."""
        with self._reading():
            if self._compact:
                return (compact_cost if compact else unigram_cost)(self._compact)
        return tokenizer_cost(self.paths, rebuilt=self.needs_transformers)

    @property
    def max_length(self) -> int:
        """The model's own limit, or the tokenizer's if that is lower and so not a placeholder."""
        stated = self.config.values.get("model_max_length", self.config.values.get("max_len"))
        limit = self._max_tokens
        return int(stated) if isinstance(stated, int | float) and 1 <= stated < limit else limit

    def special(self, role: str) -> Any:
        """A special token, as an `AddedToken`; None if the tokenizer has none in this role."""
        entry = self._special_map.values.get(role) or self.config.values.get(role) or self._defaults.get(role)
        if isinstance(entry, str):
            swallows_space = role == "mask_token" and self._class == "MPNetTokenizer"
            entry = {"content": entry, "lstrip": swallows_space}
        return _added_token(entry | {"special": True}) if isinstance(entry, dict) else None

    def build(self, *, lowercase: bool = False, compact: bool = True) -> Any:
        with self._reading():
            tokenizer = self._from_transformers() if self.needs_transformers else self._from_files(compact)
        front = front_of(tokenizer)
        front.no_padding()
        front.no_truncation()
        if lowercase:
            rest = [] if front.normalizer is None else [front.normalizer]
            front.normalizer = normalizers.Sequence([normalizers.Lowercase(), *rest])
        return tokenizer

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except Exception as error:  # `tokenizers` raises nothing narrower
            raise InputError(f"{self.paths[0]} cannot be loaded ({error}): fetch it again") from None

    def _from_transformers(self) -> Any:
        """For a model that runs in transformers, whose many tokenizer classes each amend the files."""
        from transformers import AutoTokenizer

        folder = self.paths[0].parent
        loaded: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
        self._defaults = loaded.special_tokens_map
        self.gives_token_types = "token_type_ids" in loaded.model_input_names
        return loaded.backend_tokenizer

    def _from_files(self, compact: bool) -> Any:
        tokenizer: Any
        if compact and self._compact:
            tokenizer = CompactTokenizer(self._compact)
        elif self.paths[0].name == "tokenizer.json":
            tokenizer = Tokenizer.from_file(str(self.paths[0]))
        else:
            tokenizer = self._from_vocabulary()
        self._apply_class(tokenizer)
        self._add_tokens(tokenizer)
        return tokenizer

    def _from_vocabulary(self) -> Any:
        paths = [str(path) for path in self.paths]
        if self._kind == "wordpiece":
            vocabulary = models.WordPiece.from_file(*paths, unk_token=self.special("unk_token").content)
        else:
            vocabulary = models.BPE.from_file(*paths)
        tokenizer = Tokenizer(vocabulary)
        if self._defaults is _SQUARE:
            tokenizer.post_processor = processors.BertProcessing(*self._ends(tokenizer))
        elif self._defaults.get("cls_token"):
            tokenizer.post_processor = processors.RobertaProcessing(*self._ends(tokenizer), False, False)
        return tokenizer

    def _ends(self, tokenizer: Any) -> list[tuple[str, int]]:
        names = [self.special(role).content for role in ("sep_token", "cls_token")]
        return [(name, tokenizer.token_to_id(name)) for name in names]

    def _apply_class(self, tokenizer: Any) -> None:
        """For its own classes, transformers sets these steps from the settings, whatever the file says."""
        config = self.config
        if self._kind == "wordpiece" and isinstance(tokenizer.model, models.WordPiece):
            tokenizer.normalizer = normalizers.BertNormalizer(
                handle_chinese_chars=config.get("tokenize_chinese_chars", True),
                strip_accents=config.optional("strip_accents", bool),
                lowercase=config.get("do_lower_case", True),
            )
            tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
            tokenizer.decoder = decoders.WordPiece()
        elif self._kind == "byte-level" and isinstance(tokenizer.model, models.BPE):
            prefixed = config.get("add_prefix_space", False)
            tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(prefixed)
            tokenizer.decoder = decoders.ByteLevel()
            if self._class == "RobertaTokenizer":
                trims = config.get("trim_offsets", True)
                tokenizer.post_processor = processors.RobertaProcessing(
                    *self._ends(tokenizer), trims, prefixed
                )
        elif self._kind == "sentencepiece" and is_unigram(tokenizer):
            scheme = "always" if config.get("add_prefix_space", True) else "never"
            tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
                [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace(prepend_scheme=scheme)]
            )
            front_of(tokenizer).decoder = decoders.Metaspace(prepend_scheme=scheme)

    def _specials(self) -> list[Any]:
        specials = [token for token in map(self.special, _ROLES) if token]
        for source in (self.config, self._special_map):
            extras = source.optional("additional_special_tokens", list) or ()
            specials += [
                _added_token((extra if isinstance(extra, dict) else {"content": extra}) | {"special": True})
                for extra in extras
            ]
        return specials

    def _add_tokens(self, tokenizer: Any) -> None:
        """Tokens that are matched whole, in the order of their ids; the file's own stay as they are."""
        wanted, specials = _listed_tokens(self.config, self._added), self._specials()
        known = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
        if not self.config.values.get("added_tokens_decoder"):
            # added_tokens.json gives only ids: whether a token is special stands elsewhere.
            by_content = {token.content: token for token in specials}
            wanted = [by_content.get(token.content, token) for token in wanted]
        wanted += [token for token in specials if tokenizer.token_to_id(token.content) is not None]
        fresh: dict[str, Any] = {}
        for token in wanted:
            if token.content not in known:
                fresh.setdefault(token.content, token)
        tokenizer.add_tokens(list(fresh.values()))


def _listed_tokens(config: Settings, added: Settings) -> list[Any]:
    if described := config.optional("added_tokens_decoder", dict):
        return [_added_token(described[number]) for number in sorted(described, key=int)]
    return [AddedToken(content) for content in sorted(added.values, key=added.values.__getitem__)]


def _added_token(entry: dict[str, Any]) -> Any:
    flags = {flag: entry[flag] for flag in _TOKEN_FLAGS if flag in entry}
    return AddedToken(entry["content"], **({"normalized": not entry.get("special")} | flags))
