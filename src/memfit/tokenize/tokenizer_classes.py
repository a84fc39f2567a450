"""transformers' tokenizer classes.

Each takes only the vocabulary from tokenizer.json, and sets the other steps from tokenizer_config.json,
whatever the file says of them.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from tokenizers import Regex, decoders, normalizers, pre_tokenizers

from memfit.errors import InputError
from memfit.models import keys
from memfit.models.settings import Settings
from memfit.tokenize.cuts import QWENS_PATTERN
from memfit.tokenize.sentencepiece_file import PieceOrder

# In the order in which those that the vocabulary lacks are numbered.
ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_SQUARE = dict(zip(ROLES[2:], ("[UNK]", "[SEP]", "[PAD]", "[CLS]", "[MASK]"), strict=True))
_ANGLE = dict(zip(ROLES, ("<s>", "</s>", "<unk>", "</s>", "<pad>", "<s>", "<mask>"), strict=True))
_END = "<|endoftext|>"

# From the settings and the file's normalizer, to a normalizer or None, a pre-tokenizer and a decoder.
Steps = Callable[[Settings, Any], tuple[Any, Any, Any]]
# From the settings and the special tokens by role, to the numbering of a SentencePiece model's pieces.
Ordering = Callable[[Settings, Mapping[str, str]], PieceOrder]
_MOST_EXTRA_IDS = 4096


@dataclass(frozen=True)
class TokenizerClass:
    tokens: Mapping[str, str]  # by role, where the settings name none
    model: str = ""  # the kind of vocabulary that it takes
    steps: Steps | None = None  # None where memfit uses the file as it is
    # Templates for one text and for two, with roles for tokens; "roberta"; or None to keep the file's.
    frame: tuple[str, str] | str | None = None
    gives_token_types: bool = False
    mask_takes_space: bool = False
    frame_yields: bool = False  # to the file's, if it has one
    resets_specials: bool = False  # to be matched exactly, whatever their flags say
    sentencepiece: tuple[str, Ordering] | None = None  # the file that it reads if there is no tokenizer.json


def _wordpiece(config: Settings, _: Any) -> tuple[Any, Any, Any]:
    normalizer = normalizers.BertNormalizer(
        handle_chinese_chars=config.get("tokenize_chinese_chars", True),
        strip_accents=config.optional("strip_accents", bool),
        lowercase=config.get("do_lower_case", True),
    )
    return normalizer, pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()


def _byte_level(config: Settings, _: Any) -> tuple[Any, Any, Any]:
    return None, pre_tokenizers.ByteLevel(config.get("add_prefix_space", False)), decoders.ByteLevel()


def _qwen(config: Settings, _: Any) -> tuple[Any, Any, Any]:
    to_bytes = pre_tokenizers.ByteLevel(config.get("add_prefix_space", False), use_regex=False)
    splitter = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(QWENS_PATTERN), "isolated"), to_bytes])
    return normalizers.NFC(), splitter, decoders.ByteLevel()


def _character_table(normalizer: Any) -> Any:
    """Of the file's normalizers, only SentencePiece's table of characters is kept."""
    stated = list(normalizer) if isinstance(normalizer, normalizers.Sequence) else [normalizer]
    return next((step for step in stated if isinstance(step, normalizers.Precompiled)), None)


def _sentencepiece(config: Settings, normalizer: Any) -> tuple[Any, Any, Any]:
    table = _character_table(normalizer)
    scheme = "always" if config.values.get("add_prefix_space", True) else "never"
    splitters = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace(prepend_scheme=scheme)]
    return table, pre_tokenizers.Sequence(splitters), decoders.Metaspace(prepend_scheme=scheme)


def _t5(_: Settings, normalizer: Any) -> tuple[Any, Any, Any]:
    return _sentencepiece(Settings(None), normalizer)


def _albert(config: Settings, normalizer: Any) -> tuple[Any, Any, Any]:
    table, splitter, decoder = _sentencepiece(config, normalizer)
    steps: list[Any] = [normalizers.Replace("``", '"'), normalizers.Replace("''", '"')]
    steps += [] if config.get("keep_accents", False) else [normalizers.NFKD(), normalizers.StripAccents()]
    steps += [normalizers.Lowercase()] if config.get("do_lower_case", True) else []
    return normalizers.Sequence(steps if table is None else [*steps, table]), splitter, decoder


def _deberta(config: Settings, normalizer: Any) -> tuple[Any, Any, Any]:
    table, trim = _character_table(normalizer), normalizers.Strip(left=False, right=True)
    steps: list[Any] = [normalizers.Lowercase()] if config.get("do_lower_case", False) else []
    if table is None:
        steps += [normalizers.Replace(Regex(r"\s{2,}|[\n\r\t]"), " "), normalizers.NFC(), trim]
    else:
        steps += [table, trim, normalizers.Replace(Regex(" {2,}"), " ")]
    scheme = "always" if config.values.get("add_prefix_space", True) else "first"
    splitters: list[Any] = [pre_tokenizers.Punctuation()] if config.get("split_by_punct", False) else []
    splitter = pre_tokenizers.Sequence([*splitters, pre_tokenizers.Metaspace(prepend_scheme=scheme)])
    return normalizers.Sequence(steps), splitter, decoders.Metaspace(prepend_scheme=scheme)


def _xlm_r_order(_: Settings, tokens: Mapping[str, str]) -> PieceOrder:
    """fairseq's numbers for the special tokens take the place of SentencePiece's."""
    *before, mask = ((tokens[f"{role}_token"], 0.0) for role in ("bos", "pad", "eos", "unk", "mask"))
    return PieceOrder(tuple(before), 3, (mask,), unknown_id=3)


def _camembert_order(_: Settings, tokens: Mapping[str, str]) -> PieceOrder:
    pad, unknown, mask = ((tokens[f"{role}_token"], 0.0) for role in ("pad", "unk", "mask"))
    before = ("<s>NOTUSED", 0.0), pad, ("</s>NOTUSED", 0.0), unknown, ("<unk>NOTUSED", -100.0)
    return PieceOrder(before, 1, (mask,), unknown_id=3)


def _t5_order(config: Settings, _: Mapping[str, str]) -> PieceOrder:
    if (count := config.get("extra_ids", 100)) > _MOST_EXTRA_IDS:
        raise InputError(f"{config.path}: extra_ids should be at most {_MOST_EXTRA_IDS}")
    extras = tuple(f"<extra_id_{number}>" for number in range(count))
    return PieceOrder(after=tuple((name, 0.0) for name in reversed(extras)), unknown_id=2, specials=extras)


_BERTS_FRAME = ("cls $A sep", "cls $A sep $B:1 sep:1")
_DISTILBERT = TokenizerClass(_SQUARE, "WordPiece", _wordpiece, _BERTS_FRAME)
_XLM_R = TokenizerClass(_ANGLE, "Unigram", _sentencepiece, ("bos $A eos", "bos $A eos eos $B eos"))
_AS_IT_IS = TokenizerClass({})
_CLASSES = {
    **dict.fromkeys(
        ("Bert", "ConvBert", "Electra", "LayoutLM", "MobileBert", "SqueezeBert"),
        replace(_DISTILBERT, gives_token_types=True),
    ),
    "DistilBert": _DISTILBERT,
    "MPNet": TokenizerClass(
        _ANGLE | {"unk_token": "[UNK]"}, "WordPiece", _wordpiece, "roberta", mask_takes_space=True
    ),
    **dict.fromkeys(("Roberta", "Bart", "Longformer"), TokenizerClass(_ANGLE, "BPE", _byte_level, "roberta")),
    "GPT2": TokenizerClass(dict.fromkeys(("unk_token", "bos_token", "eos_token"), _END), "BPE", _byte_level),
    "Qwen2": TokenizerClass(
        dict.fromkeys(("unk_token", "pad_token", "eos_token"), _END), "BPE", _qwen, resets_specials=True
    ),
    "XLMRoberta": replace(_XLM_R, sentencepiece=("sentencepiece.bpe.model", _xlm_r_order)),
    "Camembert": replace(
        _XLM_R, mask_takes_space=True, sentencepiece=("sentencepiece.bpe.model", _camembert_order)
    ),
    "T5": TokenizerClass(
        {"unk_token": "<unk>", "pad_token": "<pad>", "eos_token": "</s>"},
        "Unigram",
        _t5,
        ("$A eos", "$A eos $B eos"),
        sentencepiece=("spiece.model", _t5_order),
    ),
    "Albert": TokenizerClass(
        _SQUARE | {"unk_token": "<unk>", "pad_token": "<pad>"},
        "Unigram",
        _albert,
        _BERTS_FRAME,
        frame_yields=True,
        sentencepiece=("spiece.model", lambda *_: PieceOrder(unknown_id=1)),
    ),
    "DebertaV2": TokenizerClass(
        _SQUARE | {"bos_token": "[CLS]", "eos_token": "[SEP]"},
        "Unigram",
        _deberta,
        _BERTS_FRAME,
        gives_token_types=True,
        sentencepiece=("spm.model", lambda *_: PieceOrder()),
    ),
    **dict.fromkeys(("", "PreTrained", "TokenizersBackend", "PythonBackend"), _AS_IT_IS),
}
# Of these, memfit knows the tokens and not the steps.
_PARTLY_KNOWN = {"Deberta": TokenizerClass(_SQUARE, gives_token_types=True)}


def named_class(tokenizer_config: Settings, config: Settings) -> str:
    """The class that a model's files ask for; empty if they leave it to the model's type."""
    if config.get("model_type", "") == "modernbert":  # transformers disregards the class that these name
        return "PreTrainedTokenizerFast"
    stating = tokenizer_config if tokenizer_config.get("tokenizer_class", "") else config
    return keys.TOKENIZER_CLASS.check(stating).get("tokenizer_class", "")


def is_built_here(name: str) -> bool:
    """Whether memfit builds this class as transformers does."""
    return _stem(name) in _CLASSES


def find_class(name: str) -> TokenizerClass:
    return (_CLASSES | _PARTLY_KNOWN).get(_stem(name), _AS_IT_IS)


def _stem(name: str) -> str:
    return name.removesuffix("Fast").removesuffix("Tokenizer")
