"""Which files a cached model can do without, when the hub cannot be asked for them.

Each client caches only the files that it reads. Any other file that is unknown stops the job.
"""

from pathlib import PurePosixPath

from memfit.models.hub import HubRepository
from memfit.models.settings import Settings

SENTENCE_FILES = (
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    "1_Pooling/config.json",
)
SENTENCEPIECE_FILES = ("spm.model", "sentencepiece.bpe.model", "spiece.model")


def can_do_without(hub: HubRepository, file: PurePosixPath) -> bool:
    def here(*others: str) -> bool:
        return all((hub.root / file.with_name(other)).is_file() for other in others)

    def is_complete_vocabulary() -> bool:
        """If vocab.txt has a token for every embedding, no other file can add one."""
        if is_listed or not here("vocab.txt", "tokenizer_config.json", "config.json"):
            return False
        folder = hub.root / file.parent
        with (folder / "vocab.txt").open("rb") as tokens:
            return sum(1 for _ in tokens) == Settings(folder / "config.json").optional("vocab_size", int)

    is_listed = hub.has(str(file))
    match file.name:
        case "modules.json":  # the tasks that depend on it call `require_known`
            return True
        case "vocab.txt":
            return here("tokenizer.json")
        case "vocab.json" | "merges.txt":
            return here("tokenizer.json") or here("vocab.txt")
        case name if name in SENTENCEPIECE_FILES:
            return any(map(here, ("tokenizer.json", "vocab.txt", "vocab.json", *SENTENCEPIECE_FILES)))
        case "special_tokens_map.json" | "added_tokens.json":  # older forms of what these two hold
            return here("tokenizer.json", "tokenizer_config.json") or is_complete_vocabulary()
        case "tokenizer.json":
            has_vocabulary = here("vocab.txt") or here("vocab.json", "merges.txt")
            return is_complete_vocabulary() or (
                has_vocabulary and here("added_tokens.json") and not is_listed
            )
        case "model.safetensors.index.json":  # the weights are then the file that is found wanting
            return here("model.safetensors") or not is_listed
        case "pytorch_model.bin.index.json":
            return not is_listed
    # sentence-transformers reads its other files only by way of modules.json.
    if str(file) not in SENTENCE_FILES or (hub.root / "modules.json").is_file():
        return False
    return hub.has("modules.json") is not False or not is_listed
