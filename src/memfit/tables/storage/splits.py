"""The splits of a dataset, which `datasets` finds in the names of its folders and files."""

import os
import re
from typing import Final

from memfit.errors import InputError

# `datasets`' words for each split, and the characters that set a word apart in a name.
_WORDS: Final = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "dev", "val"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
    "testa": "validation",  # CoNLL's
    "testb": "test",
}
_WORD: Final = re.compile(rf"(?i)(?<![^-._ 0-9/])({'|'.join(_WORDS)})(?:set|data)?(?![^-._ 0-9/])", re.ASCII)
_SHARD: Final = re.compile(r"(\w+(?:\.\w+)*)-[0-9]{5}-of-[0-9]{5}.*\..*")  # of a split with any name
_PARTITION: Final = re.compile(r"(?i)(?:^|/)split=([^/]+)/")
_MOST_NAMED: Final = 8


class Splits:
    """Is shown the files under one folder. Splits are different data, and are not read as one unasked."""

    def __init__(self, root: str, by_partition: bool) -> None:
        self._root, self._by_partition = root, by_partition
        # Each layout's splits, with a name for their files. The first layout that has several counts.
        self._layouts: tuple[dict[str, str], ...] = ({}, {}, {}, {})
        self.all_in_splits = True

    def add(self, relative: str) -> None:
        folder, name = relative[: relative.rfind("/") + 1], relative[relative.rfind("/") + 1 :]
        shard, partition = _SHARD.fullmatch(name), self._by_partition and _PARTITION.search(folder)
        in_folder, in_name = _WORD.search(folder), _WORD.search(name)
        suffix = os.path.splitext(f"_{name[in_name.end() :]}")[1] if in_name else ""  # eng.train has none
        found = (
            shard and (shard[1], f"{folder}{shard[1]}-*"),
            partition and (partition[1], folder[: partition.end()]),
            in_folder and (_WORDS[in_folder[1].lower()], folder[: folder.index("/", in_folder.end())]),
            in_name and (_WORDS[in_name[1].lower()], f"{folder}{name[: in_name.end()]}*{suffix}"),
        )
        self.all_in_splits &= any(found)
        for splits, split in zip(self._layouts, found, strict=True):
            if split and len(splits) <= _MOST_NAMED:
                splits.setdefault(*split)

    def refuse_several(self, name: str) -> None:
        for splits in self._layouts:
            if len(splits) > 1:
                names = sorted(splits, key=lambda split: (split != "train", split))
                listed = ", ".join(names[:_MOST_NAMED]) + " and more" * (len(names) > _MOST_NAMED)
                raise InputError(
                    f"{name} holds several datasets, the splits {listed}: give one, such as "
                    f"'{os.path.join(self._root, splits[names[0]])}'. To read them as one, name each"
                )
