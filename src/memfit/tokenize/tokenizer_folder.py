"""A tokenizer on its own: a model's folder or hub name, which need not have weights or a config."""

from pathlib import Path

from memfit.models.folder import TOKENIZER_FILES, ModelFolder

# The class that transformers assumes for a `model_type`, when the tokenizer's settings name none.
_TYPES = {
    "BertTokenizer": "bert convbert distilbert electra ernie layoutlm mobilebert nomic_bert squeezebert",
    "MPNetTokenizer": "mpnet",
    "RobertaTokenizer": "roberta bart data2vec-text ibert longformer roberta-prelayernorm",
    "XLMRobertaTokenizer": "xlm-roberta xlm-roberta-xl xmod",
    "CamembertTokenizer": "camembert",
    "GPT2Tokenizer": "gpt2 gpt_neo gptj",
    "T5Tokenizer": "t5 mt5",
    "AlbertTokenizer": "albert",
    "DebertaTokenizer": "deberta",
    "DebertaV2Tokenizer": "deberta-v2",
}
# Their positions start after the padding id, so two of them hold no token.
_OFFSET_POSITIONS = ("roberta", "camembert", "longformer", "mpnet", "xmod", "ibert", "data2vec-text")
UNLIMITED_TOKENS = 1 << 24


def usual_class(model_type: str) -> str:
    return next((name for name, kinds in _TYPES.items() if model_type in kinds.split()), "")


class TokenizerFolder:
    def __init__(self, tokenizer: str | Path, revision: str | None, subfolder: str | None = None) -> None:
        self.folder = ModelFolder(
            tokenizer, revision, TOKENIZER_FILES, subfolder=subfolder, has_weights=False
        )
        self.name, self.find, self.settings = self.folder.name, self.folder.find, self.folder.settings
        self.config = self.settings("config.json")
        kind = self.config.get("model_type", "")
        self.usual_class = usual_class(kind)
        if not (kind or self.find("tokenizer.json")) and self.find("vocab.txt"):
            self.usual_class = "BertTokenizer"
        positions = self.config.get("max_position_embeddings", self.config.get("n_positions", 0))
        if any(name in kind for name in _OFFSET_POSITIONS):
            positions -= 2
        self.max_tokens = positions if positions > 0 else UNLIMITED_TOKENS
