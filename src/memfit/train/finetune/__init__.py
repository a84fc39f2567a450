"""`--method finetune` and `--method lora`: training a `transformers` model."""

import sys

from memfit.memory.allocator import is_settled

# `transformers` imports these wherever they are installed, for some 50 MiB, and training uses none.
# A command's process is ours alone, so there they are made to look absent.
for _name in ("accelerate", "scipy", "sklearn", "torchaudio", "torchvision") if is_settled() else ():
    sys.modules.setdefault(_name, None)  # type: ignore[arg-type]
