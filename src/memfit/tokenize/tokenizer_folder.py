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
# Models of these types name an older class, such as GPT-2's, whose steps are not those of their
# tokenizer.json. transformers disregards that class, and does so for a few repositories by their names.
_FILE_DECIDES = """EvollaModel arctic aria beam bigbird_pegasus canary chatlm cohere_asr ernie4_5 ernie4_5_moe
    flex_olmo fuyu glm glm4 glm4_moe glm4_moe_lite glm4v glm4v_moe glm_image glmasr got_ocr2 gpt_bigcode
    gradium_phonon_tts granite granitemoe granitemoehybrid granitemoeshared h2ovl_chat hyperclovax
    hyperclovax_vlm internlm2 internlm3 iquestcoder jamba kimi_k25 kimi_linear kosmos-2 llava llava_next
    mimo_v2_flash minicpm3 minicpm_ocr minicpmv minicpmv4_6 minicpmv4_7 minimax_m2 ministral ministral3
    mistral mistral3 mistral_large4 mixtral modernbert modernbert-decoder molmo molmo2 nemo_speechlm nemotron
    nvfp4 nystromformer olmo2 olmo3 olmo_hybrid omniasr opencua openvla paddleocr_vl pegasus_x persimmon phi3
    phi3_v phimoe pix2struct pixtral pocket_tts qwen3_5 qwen3_5_moe qwen3_5_moe_text qwen4_exp siglip2 smolvlm
    stablelm step3_vl umt5 vipllava voxtral voxtral_realtime xlm-roberta-xl"""
_FILE_DECIDES_IN = ("allenai/dolma2-tokenizer",)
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

    @property
    def file_decides(self) -> bool:
        """Whether tokenizer.json stands as it is, whichever class the settings name."""
        kind = self.config.get("model_type", "")
        is_listed = kind in _FILE_DECIDES.split() or self.name.lower() in _FILE_DECIDES_IN
        return is_listed and self.find("tokenizer.json") is not None
