"""Builds a model's tokenizer from its files, to give the tokens that `transformers` gives."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, models, normalizers, processors

from memfit.errors import InputError
from memfit.models import keys
from memfit.models.families.spec import EncoderSpec
from memfit.models.model import Model
from memfit.models.settings import Settings
from memfit.tokenize.compact import CompactTokenizer, front_of
from memfit.tokenize.sentencepiece_file import SentencePieceFile, scan_sentencepiece
from memfit.tokenize.tokenizer_classes import ROLES, find_class, named_class
from memfit.tokenize.tokenizer_cost import (
    TokenizerCost,
    compact_cost,
    listed_cost,
    tokenizer_cost,
    unigram_cost,
)
from memfit.tokenize.tokenizer_folder import TokenizerFolder, usual_class
from memfit.tokenize.unigram_file import UnigramFile, scan_unigram

_VOCABULARY_FILES = {"WordPiece": ("vocab.txt",), "BPE": ("vocab.json", "merges.txt")}
# What transformers' classes give a vocabulary's model, whatever tokenizer.json says.
_MODEL_SETTINGS: dict[str, dict[str, Any]] = {
    "WordPiece": {"continuing_subword_prefix": "##", "max_input_chars_per_word": 100},
    "BPE": {"dropout": None, "unk_token": None, "byte_fallback": False, "ignore_merges": False},
}
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


class TokenizerFiles:
    """Which files a tokenizer comes from. Making this loads nothing large; `build` does."""

    def __init__(self, model: Model | TokenizerFolder) -> None:
        self._model = model
        self.config = keys.TOKENIZER.check(model.settings("tokenizer_config.json"))
        # The two older files count only where the settings do not list the added tokens themselves.
        older = [model.settings(name).values for name in ("special_tokens_map.json", "added_tokens.json")]
        self._lists_tokens = "added_tokens_decoder" in self.config.values
        special_map, self._added_ids = ({}, {}) if self._lists_tokens else older
        self._named_tokens = self.config.values | special_map
        self.feeds_model = isinstance(model, Model)
        if isinstance(model, Model):
            usual = model.spec.tokenizer_class if isinstance(model.spec, EncoderSpec) else ""
            self._max_tokens, self.needs_transformers = model.spec.max_tokens, not usual
        else:
            usual, self._max_tokens, self.needs_transformers = model.usual_class, model.max_tokens, False
        self._class_name = named_class(self.config, model.config) or usual
        self.disregards_class = bool(
            isinstance(model, TokenizerFolder) and find_class(self._class_name).steps and model.file_decides
        )
        if self.disregards_class:
            self._class_name = "PreTrainedTokenizerFast"
        self._pieces_path = self._find_sentencepiece()
        if self._pieces_path and self.needs_transformers:  # which would need two more packages to read it
            self.needs_transformers = False
            self._class_name = self._class_name or usual_class(model.config.get("model_type", ""))
        self._class = find_class(self._class_name)
        self._kind, self._defaults = self._class.model, self._class.tokens  # no kind where the file decides
        inputs = self.config.optional("model_input_names", list)
        self.gives_token_types = (
            self._class.gives_token_types if inputs is None else "token_type_ids" in inputs
        )
        self.keeps_end = False  # of a text that is too long; `build` finds out
        self.paths = self._find_vocabulary()
        if isinstance(model, Model) and isinstance(model.spec, EncoderSpec):
            reads_pairs = model.has_head("ForSequenceClassification") or model.has_head(
                "ForQuestionAnswering"
            )
            if reads_pairs and model.spec.token_types > 1 and not self.gives_token_types:
                model.rules.add("no token types")
            if self.config.get("split_special_tokens", False):
                model.rules.add("special tokens are split")
            if self.max_length > self._max_tokens:
                model.rules.add("model_max_length is followed")

    def _find_sentencepiece(self) -> Path | None:
        """The SentencePiece model, if the tokenizer comes only as that and memfit builds its class."""
        name = self._class_name or usual_class(self._model.config.get("model_type", ""))
        source = find_class(name).sentencepiece
        return self._model.find(source[0]) if source and not self._model.find("tokenizer.json") else None

    @cached_property
    def _sentencepiece(self) -> SentencePieceFile | None:
        if not (self._pieces_path and self._class.sentencepiece):
            return None
        named = {role: token.content for role in ROLES if (token := self.special(role))}
        order = self._class.sentencepiece[1](self.config, {**self._defaults, **named})
        return scan_sentencepiece(self._pieces_path, order)

    def _find_vocabulary(self) -> list[Path]:
        if whole := self._pieces_path or self._model.find("tokenizer.json"):
            return [whole]
        kind = self._kind
        if self.needs_transformers:
            kind = "WordPiece" if self._model.find("vocab.txt") else "BPE"
        paths = [self._model.find(name) for name in _VOCABULARY_FILES.get(kind, ())]
        if not paths or None in paths:
            raise InputError(
                f"{self._model.name} has no tokenizer.json, nor a vocabulary that memfit can build its "
                f"{self._class_name or 'tokenizer'} from: write one with "
                "`AutoTokenizer.from_pretrained(...).save_pretrained(FOLDER)`"
            )
        return [path for path in paths if path]

    @cached_property
    def _compact(self) -> UnigramFile | None:
        """The file, if a `CompactTokenizer` gives exactly its tokens."""
        file: UnigramFile | None = self._sentencepiece
        if self.paths[0].name == "tokenizer.json" and not self.needs_transformers:
            file = scan_unigram(self.paths[0])
        if file is None or not file.has_usual_pieces:
            return None
        by_class = self._kind == "Unigram"
        # T5's class takes no such setting.
        marks_words = self.config.values.get("add_prefix_space", True) or self._class_name.startswith("T5")
        if self._class_name.startswith("DebertaV2") and self.config.get("split_by_punct", False):
            return None
        if not (marks_words if by_class else file.splits_as_usual):
            return None
        added = [*self._listed_tokens({}), *self._specials()]
        return file if all(file.takes_as_added(token.content) for token in added) else None

    def cost(self, *, compact: bool = True) -> TokenizerCost:
        """Without `compact`, `tokenizers` does it all: faster, and perhaps ten times as large."""
        with self._reading():
            if self._compact and (compact or not self._sentencepiece):
                return (compact_cost if compact else unigram_cost)(self._compact)
            if self._sentencepiece:
                return listed_cost(self._sentencepiece)
        return tokenizer_cost(self.paths, rebuilt=self.needs_transformers)

    @property
    def max_length(self) -> int:
        """The tokenizer's limit if the model can take it, so that it is no placeholder; else the model's."""
        stated = self.config.values.get("model_max_length", self.config.values.get("max_len"))
        model = self._model
        # sentence-transformers stops at the config's positions, even where the model could go on.
        limit = (
            model.spec.longest_tokens if isinstance(model, Model) and not model.modules else self._max_tokens
        )
        return int(stated) if isinstance(stated, int | float) and 1 <= stated <= limit else self._max_tokens

    def special(self, role: str) -> Any:
        """A special token, as an `AddedToken`; None if the tokenizer has none in this role."""
        entry = self._named_tokens.get(role, self._defaults.get(role))
        if isinstance(entry, str) and role == "mask_token" and self._class.mask_takes_space:
            entry = {"content": entry, "lstrip": True}
        return _special_token(entry)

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
        inputs = self.config.optional("model_input_names", list)  # which an adapter may have set
        self.gives_token_types = "token_type_ids" in (loaded.model_input_names if inputs is None else inputs)
        self.keeps_end = loaded.truncation_side == "left"
        return loaded.backend_tokenizer

    def _from_files(self, compact: bool) -> Any:
        tokenizer: Any
        if compact and self._compact:
            tokenizer = CompactTokenizer(self._compact)
        elif pieces := self._sentencepiece:
            tokenizer = Tokenizer(
                models.Unigram(list(pieces.entries()), pieces.settings["model"]["unk_id"], False)
            )
        elif self.paths[0].name == "tokenizer.json":
            tokenizer = Tokenizer.from_file(str(self.paths[0]))
        else:
            tokenizer = Tokenizer(getattr(models, self._kind).from_file(*map(str, self.paths)))
        if self._sentencepiece and (table := self._sentencepiece.character_table):
            front_of(tokenizer).normalizer = normalizers.Precompiled(table)
        side = (front_of(tokenizer).truncation or {}).get("direction", "right")
        self.keeps_end = self.config.get("truncation_side", side) == "left"
        listed = self._listed_tokens(tokenizer.get_added_tokens_decoder())
        # A class could make nothing of another kind of vocabulary, so there the file stands.
        fits = self._kind == type(tokenizer.model).__name__
        if fits:
            tokenizer = self._rebuilt(tokenizer)
        present = {token.content for token in (*listed, *tokenizer.get_added_tokens_decoder().values())}
        for token in self._specials():
            is_wanted = fits or not self._defaults or tokenizer.token_to_id(token.content) is not None
            if is_wanted and token.content not in present:
                present.add(token.content)
                listed.append(token)
        if fits and self._class.resets_specials:
            listed += [_special_token(token.content) for token in self._specials()]
        tokenizer.add_tokens(listed)
        front = front_of(tokenizer)
        front.encode_special_tokens = self.config.get("split_special_tokens", False)
        if fits and self._class.frame and not (self._class.frame_yields and front.post_processor):
            front.post_processor = self._frame(tokenizer, self._class.frame)
        elif front.post_processor is None:
            front.post_processor = self._frame(tokenizer, self._plain_frame())
        return tokenizer

    def _rebuilt(self, tokenizer: Any) -> Any:
        """The same vocabulary, with the class's own steps and no added tokens."""
        assert self._class.steps
        stored = front_of(tokenizer)
        front: Any = Tokenizer(stored.model)
        for name, value in _MODEL_SETTINGS.get(self._kind, {}).items():
            setattr(front.model, name, value)
        if self._kind == "WordPiece":
            front.model.unk_token = self.special("unk_token").content
        front.post_processor = stored.post_processor
        front.normalizer, splitter, front.decoder = self._class.steps(self.config, stored.normalizer)
        if isinstance(tokenizer, CompactTokenizer):
            tokenizer.front = front
        else:
            tokenizer = front
        tokenizer.pre_tokenizer = splitter
        return tokenizer

    def _plain_frame(self) -> tuple[str, str]:
        """transformers follows add_bos_token and add_eos_token only where there is no tokenizer.json."""
        bos, eos = (
            [role] * (self.config.get(f"add_{role}_token", False) and bool(self.special(f"{role}_token")))
            for role in ("bos", "eos")
        )
        if self.paths[0].name == "tokenizer.json":
            bos = eos = []
        single = [*bos, "$A", *eos]
        return " ".join(single), " ".join([*single, *(f"{part}:1" for part in (*bos, "$B", *eos))])

    def _frame(self, tokenizer: Any, frame: tuple[str, str] | str) -> Any:
        def numbered(role: str) -> tuple[str, int]:
            content = self.special(f"{role}_token").content
            return content, tokenizer.token_to_id(content)

        if isinstance(frame, str):
            config = self.config if self._kind == "BPE" else Settings(None)
            trims, prefixed = config.get("trim_offsets", True), config.get("add_prefix_space", False)
            return processors.RobertaProcessing(numbered("sep"), numbered("cls"), trims, prefixed)
        roles = {part.partition(":")[0] for part in frame[1].split()} - {"$A", "$B"}
        return processors.TemplateProcessing(*frame, [(role, numbered(role)[1]) for role in sorted(roles)])

    def _specials(self) -> list[Any]:
        named = self._named_tokens
        entries = [named[key] for key in named if key.endswith("_token") and key not in ROLES]
        extras = named.get("extra_special_tokens") or named.get("additional_special_tokens") or ()
        lists = (named.get(f"{word}_special_tokens") for word in ("extra", "additional"))
        if self._sentencepiece and not any(isinstance(listed, list) for listed in lists):
            entries += self._sentencepiece.specials
        entries += extras.values() if isinstance(extras, dict) else extras
        return [token for token in (*map(self.special, ROLES), *map(_special_token, entries)) if token]

    def _listed_tokens(self, in_file: dict[int, Any]) -> list[Any]:
        """Tokens that are matched whole, in the order of their ids."""
        if self._lists_tokens:
            described = self.config.optional("added_tokens_decoder", dict) or {}
            return [_added_token(described[number]) for number in sorted(described, key=int)]
        specials = {token.content for token in self._specials()}
        by_id = {
            number: _added_token({"content": content, "special": content in specials})
            for content, number in self._added_ids.items()
        }
        return [token for _, token in sorted((by_id | in_file).items())]


def _special_token(entry: Any) -> Any:
    entry = {"content": entry} if isinstance(entry, str) else entry
    return _added_token(entry | {"special": True}) if entry and isinstance(entry, dict) else None


def _added_token(entry: dict[str, Any]) -> Any:
    flags = {flag: entry[flag] for flag in _TOKEN_FLAGS if flag in entry}
    return AddedToken(entry["content"], **({"normalized": not entry.get("special")} | flags))
