"""Where a text can be cut so that its parts, tokenized apart, give exactly the tokens of the whole.

That depends on the tokenizer's pipeline. Each step must be one that is known to look no further than a
word; for any other pipeline there is no rule, and texts are tokenized whole.
"""

import json
import string
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Pairs = NDArray[np.bool_]  # by a byte of UTF-8, then by the byte before it

_SPACES = b" \t\n\r"
_PUNCTUATION = string.punctuation.encode()
_LETTERS, _DIGITS = string.ascii_letters.encode(), string.digits.encode()
_HAN_LEADS = bytes(range(0xE4, 0xEA))  # U+4000 to U+9FFF: all Han, but for the hexagrams
_HEXAGRAMS = "".join(map(chr, range(0x4DC0, 0x4E00)))
# The last bytes of Unicode's other spaces, which a byte-level pattern joins to a space after them.
_MAY_END_A_SPACE = bytes([*range(1, 32), *range(0x80, 0x8B), 0x9F, 0xA0, 0xA8, 0xA9, 0xAF])
_AFTER_INK = [byte for byte in range(256) if byte not in _SPACES + _MAY_END_A_SPACE]
QWENS_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)
_MADE_BY_NFC = set("K;`")  # the only ASCII that it makes of other characters
_LOCAL_NORMALIZERS = {"Lowercase", "NFC", "NFD", "NFKC", "NFKD", "Nmt", "Precompiled", "StripAccents"}
_MOST_FRAGILE_TOKENS = 8
_SEARCHED_CHARACTERS = 256


@dataclass(frozen=True)
class CutRule:
    cuts: Pairs
    dropped: bytes  # characters that give no token and have no effect, once a text is cut at them
    fragile: tuple[str, ...]  # a text that holds one of these cannot be cut
    has_hexagram_trap: bool = False
    # A text whose first character is deleted gets all its offsets moved by one.
    needs_plain_start: bool = False
    # How a word of ASCII letters, perhaps after one space, reaches the model; None if that is not known.
    # Given such words directly, the model takes a third of the time that the whole pipeline does.
    respell: Callable[[str], str] | None = None

    def allows(self, text: str) -> bool:
        if self.needs_plain_start and not text[:1].isprintable():
            return False
        return not any(token in text for token in self.fragile)

    def cut_before(self, text: str, end: int) -> int:
        """The last cut at or shortly before `end`, which is inside the text; 0 if there is none."""
        for at in range(end, max(0, end - _SEARCHED_CHARACTERS), -1):
            if self.cuts[text[at].encode()[0], text[at - 1].encode()[-1]] and text[at] not in _HEXAGRAMS:
                return at
        return 0


def find_rule(tokenizer: Any, *, offsets: bool) -> CutRule | None:
    """With `offsets`, the parts must also give the whole text's offsets."""
    normalizers = _steps(tokenizer.normalizer, "normalizers")
    splitters = _steps(tokenizer.pre_tokenizer, "pretokenizers")
    kinds = [step["type"] for step in splitters]
    cleaning = {step["type"] for step in normalizers}
    if getattr(tokenizer.model, "dropout", None):
        return None
    cuts, dropped, han = np.zeros((256, 256), bool), b"", False
    respell: Callable[[str], str] | None = None
    if kinds == ["BertPreTokenizer"] and cleaning <= {"BertNormalizer", "Lowercase", "NFD", "StripAccents"}:
        dropped, han = _SPACES, any(step.get("handle_chinese_chars") for step in normalizers)
        cuts[list(_SPACES + _PUNCTUATION + _HAN_LEADS * han), :] = cuts[:, list(_SPACES + _PUNCTUATION)] = (
            True
        )
        lowers = any(step["type"] == "Lowercase" or step.get("lowercase") for step in normalizers)
        respell = str.lower if lowers else str
    elif kinds == ["ByteLevel"] and splitters[0].get("use_regex", True) and cleaning <= {"NFC"}:
        prefixed = splitters[0]["add_prefix_space"]
        trims = _steps(tokenizer.post_processor, "processors")
        # Offsets are then trimmed in one way for a text's first token, and in another for the rest.
        if offsets and any(s.get("trim_offsets") and (prefixed or s["add_prefix_space"]) for s in trims):
            return None
        _mark_byte_level(cuts, prefixed)
        respell = None if offsets or prefixed else lambda words: words.replace(" ", "Ġ")
    elif _is_qwens(splitters) and cleaning <= {"NFC"}:
        if offsets and any(
            step.get("trim_offsets") for step in _steps(tokenizer.post_processor, "processors")
        ):
            return None
        cuts[ord(" "), _AFTER_INK] = True  # a sign joins the letters after it, and the line ends too
    elif _splits_at_spaces(splitters) and all(_is_local(step, kinds[0]) for step in normalizers):
        cuts[ord(" "), ord(" ") + 1 :] = True
    else:
        return None
    moves_offsets = offsets and "Precompiled" in cleaning
    fragile = _protect_added_tokens(tokenizer, cuts, all_fragile=moves_offsets)
    added = tokenizer.get_added_tokens_decoder().values()
    if any(not token.content.strip() or token.content.strip().isalpha() for token in added):
        respell = None
    return None if fragile is None else CutRule(cuts, dropped, fragile, han, moves_offsets, respell)


def _steps(component: Any, key: str) -> list[dict[str, Any]]:
    def flatten(step: dict[str, Any]) -> list[dict[str, Any]]:
        return [leaf for inner in step[key] for leaf in flatten(inner)] if key in step else [step]

    return [] if component is None else flatten(json.loads(component.__getstate__()))


def _mark_byte_level(cuts: Pairs, prefixed: bool) -> None:
    """GPT-2's pattern: runs of letters, of digits or of other signs, each with the space before it."""
    cuts[np.ix_(list(b" " if prefixed else _SPACES), _AFTER_INK)] = True
    if not prefixed:  # or each part would be given a space
        for one in (_LETTERS, _DIGITS, _PUNCTUATION):
            others = [byte for byte in _LETTERS + _DIGITS + _PUNCTUATION if byte not in one]
            cuts[np.ix_(list(one), others)] = True
        cuts[list(_LETTERS), ord("'")] = False  # 's, 'll


def splits_as_qwen(tokenizer: Any) -> bool:
    return _is_qwens(_steps(tokenizer.pre_tokenizer, "pretokenizers"))


def _is_qwens(splitters: list[dict[str, Any]]) -> bool:
    match splitters:
        case [
            {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False},
            {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False},
        ]:
            return bool(pattern == QWENS_PATTERN)
    return False


def _splits_at_spaces(splitters: list[dict[str, Any]]) -> bool:
    if any(step.get("prepend_scheme") == "first" or step.get("split") is False for step in splitters):
        return False
    kinds = [step["type"] for step in splitters]
    return kinds in (["Metaspace"], ["WhitespaceSplit", "Metaspace"], ["WhitespaceSplit"], ["Whitespace"])


def _is_local(step: dict[str, Any], first_splitter: str) -> bool:
    if step["type"] != "Replace":
        return step["type"] in _LOCAL_NORMALIZERS
    if step["pattern"] == {"Regex": " {2,}"}:  # harmless only where spaces are thrown away
        return step["content"] == " " and first_splitter != "Metaspace"
    return bool(step["content"]) and " " not in step["pattern"].get("String", " ")


def _protect_added_tokens(tokenizer: Any, cuts: Pairs, all_fragile: bool) -> tuple[str, ...] | None:
    """Forbids cuts inside them. Gives those that are affected by their neighbours; None if that fails."""
    fragile = []
    only_composes = {step["type"] for step in _steps(tokenizer.normalizer, "normalizers")} == {"NFC"}
    for token in tokenizer.get_added_tokens_decoder().values():
        looks_around = token.lstrip or token.rstrip or token.single_word
        normalized = token.normalized and tokenizer.normalizer is not None
        if only_composes and token.content.isascii() and _MADE_BY_NFC.isdisjoint(token.content):
            normalized = False  # it has one spelling
        content = tokenizer.normalizer.normalize_str(token.content) if normalized else token.content
        spelling = np.frombuffer(content.encode(), np.uint8)
        has_space = any(character.isspace() for character in content)
        if normalized and (looks_around or has_space or cuts[spelling[1:], spelling[:-1]].any()):
            return None  # it can be spelled in any number of ways
        if looks_around or has_space or all_fragile:
            fragile.append(token.content)
    for token in tokenizer.get_added_tokens_decoder().values():
        if token.content not in fragile:
            spelling = np.frombuffer(token.content.encode(), np.uint8)
            cuts[spelling[1:], spelling[:-1]] = False
    if len(fragile) > _MOST_FRAGILE_TOKENS:  # their beginnings stand for them: `<e` for 100 `<extra_id_N>`
        fragile = [token[:2] for token in fragile]
    return tuple(dict.fromkeys(fragile))
