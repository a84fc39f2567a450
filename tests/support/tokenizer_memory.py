"""tokenizer_memory.py MODEL [--whole]: a tokenizer's planned and measured memory, as JSON.

--whole leaves a Unigram model to `tokenizers`.
"""

import json
import random
import sys
from pathlib import Path

from memfit.memory.allocator import settle_process, trim


def resident(field):
    rows = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return int(rows[field].split()[0]) * 1024


def measured(action):
    """What `action` leaves resident, and its peak."""
    trim()
    Path("/proc/self/clear_refs").write_text("5")  # starts the peak again
    before = resident("VmRSS")
    kept = action()
    trim()
    return kept, resident("VmRSS") - before, resident("VmHWM") - before


def main():
    settle_process()
    from memfit.tokenize.tokenizer import TOKENIZING_BYTES, TextTokenizer
    from memfit.tokenize.tokenizer_files import TokenizerFiles
    from memfit.tokenize.tokenizer_folder import TokenizerFolder

    files, rng = TokenizerFiles(TokenizerFolder(sys.argv[1], None)), random.Random(0)
    compact = "--whole" not in sys.argv
    cost, _, sizing = measured(lambda: files.cost(compact=compact))
    tokenizer, held, loading = measured(lambda: TextTokenizer(files, 1 << 30, compact=compact))
    texts = [character * 9000 for character in "🙂ﷺ.a-㌖"]
    texts += ["".join(rng.choices("abcdefgh中ж", k=250)) for _ in range(3000)]
    _, _, tokenizing = measured(lambda: sum(map(tokenizer.count, texts)))
    figures = {
        "sizing": sizing,
        "loading": [cost.held_bytes + cost.loading_bytes, loading],
        "working": [cost.held_bytes + cost.piece_bytes + TOKENIZING_BYTES, held + tokenizing],
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
