"""Seeded texts: ordinary ones, and ones that break tokenizers."""

import random

_PROSE = """
Marta Oyelaran left Lisbon on the night ferry , carrying two crates of seedlings for the botanical garden
in Funchal . The harbour master , who had studied at Aberdeen University , didn't believe that they would
survive ; "salt gets everywhere," he wrote to the Ministry of Agriculture (reference 4471-B). By March 1987
nineteen unremarkable saplings stood behind the customs house, and visitors from Kyoto, Nairobi and São
Paulo photographed them. What happened to the twentieth? Nobody knows!
"""
WORDS = _PROSE.split()
_HOSTILE = [
    *("  ", "\n", "\t\t", " \n ", "\u200b", "\u0301", "\xa0", "\u3000", "\x07", "\ufeff"),
    *("[MASK]", "[SEP]", "<mask>", "</s>", "<pad>", "<s>", "<unk>"),
    *("東京都に住んでいます。", "北京大学", "مرحبا بالعالم", "ﷺ", "한국어", "Straße", "İstanbul", "ǅ", "ﬁ"),
    *("🙂", "👩‍👩‍👧", "e\u0301", "l'été", "3.14159", "a" * 120, "-" * 40, "https://example.org/a?b=c"),
]


def prose(seed, words):
    return " ".join(random.Random(seed).choices(WORDS, k=words))


def hostile(seed, parts):
    rng = random.Random(seed)
    return "".join(
        rng.choice(_HOSTILE if rng.random() < 0.3 else WORDS) + rng.choice(["", " ", " ", " "])
        for _ in range(parts)
    )


def mixed(count, longest=120, seed=0):
    """Texts of many lengths, some of them equal, some hostile, and an empty one."""
    rng = random.Random(seed)
    lengths = [rng.choice([1, 3, 3, 8, rng.randint(1, longest)]) for _ in range(count - 1)]
    return [(hostile if at % 4 == 3 else prose)(seed + at, words) for at, words in enumerate(lengths)] + [""]


def rows_for(task, texts):
    if task == "qa":
        return [{"question": prose(at, 2 + at % 7) + "?", "context": text} for at, text in enumerate(texts)]
    if task == "rerank":
        return [{"query": prose(at, 1 + at % 9), "text": text} for at, text in enumerate(texts)]
    return [{"text": text} for text in texts]
