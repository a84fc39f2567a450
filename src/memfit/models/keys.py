"""Every key that `transformers` and sentence-transformers read from a model's files, and what memfit does.

A key is followed, has no effect on results, or is refused unless its value is one that changes nothing.
`tests/models/test_keys.py` changes each in turn and compares with those libraries. It also fails when
they gain a key.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from memfit.errors import InputError
from memfit.models.settings import Settings


@dataclass(frozen=True)
class Refused:
    reason: str
    is_harmless: Callable[[Any], bool] = lambda value: not value  # null always is


@dataclass(frozen=True)
class Keys:
    followed: str = ""
    no_effect: str = ""
    refused: Mapping[str, Refused] = field(default_factory=dict)
    closed: bool = False  # whether a key that is not listed is refused too, because it could mean anything

    def __or__(self, other: "Keys") -> "Keys":
        followed, no_effect = f"{self.followed} {other.followed}", f"{self.no_effect} {other.no_effect}"
        return Keys(followed, no_effect, {**self.refused, **other.refused}, self.closed)

    def check(self, settings: Settings) -> Settings:
        listed = f"{self.followed} {self.no_effect}".split()
        for key, value in settings.values.items():
            rule = self.refused.get(key, _UNKNOWN if self.closed and key not in listed else None)
            if rule and value is not None and not rule.is_harmless(value):
                raise InputError(f"{settings.path} sets {key} to {value!r:.80}: {rule.reason}")
        return settings


def _only(*values: object) -> Refused:
    return Refused(
        f"memfit runs only models with {' or '.join(map(repr, values))} there", values.__contains__
    )


def _own_code(auto_class: str, known: str | None = None) -> Refused:
    """Such code may compute anything, unless it is the module that an adapter stands for."""

    def is_harmless(classes: Any) -> bool:
        if not isinstance(classes, dict):
            return not classes
        targets = (str(target) for name, target in classes.items() if name.startswith(auto_class))
        # A target is [repository--]module.Class.
        return all(target.rpartition("--")[2].rpartition(".")[0] == known for target in targets)

    return Refused("the model needs its own code, which memfit never runs", is_harmless)


_UNKNOWN = Refused("memfit does not support that key; remove it to run without it", lambda value: False)
_OTHER_FILES = Refused("memfit reads only the files that have the usual names; save the model again")
_ABSOLUTE = "memfit runs only models with absolute positions there"

# config.json, whichever backend runs the model. The arithmetic is float32, whatever `dtype` says.
# A CrossEncoder's activation is not applied: rerank gives the sigmoid, or logits with --raw-scores.
CONFIG = Keys(
    "model_type architectures id2label num_labels problem_type tokenizer_class",
    """transformers_version _name_or_path dtype torch_dtype label2id return_dict output_hidden_states
    output_attentions chunk_size_feed_forward is_encoder_decoder use_cache gradient_checkpointing
    _attn_implementation initializer_range bos_token_id eos_token_id classifier_dropout
    sentence_transformers sbert_ce_default_activation_function""",
    {
        "auto_map": _own_code("AutoModel"),
        "quantization_config": Refused("quantized models are not supported; name the one it was made from"),
        "transformers_weights": _only("model.safetensors", "model.safetensors.index.json"),
        "configuration_files": _OTHER_FILES,
        # transformers 4 followed these two. Version 5 ignores them, and so computes another model.
        "pruned_heads": Refused("models with pruned heads are not supported"),
        "position_embedding_type": Refused(_ABSOLUTE, lambda kind: not str(kind).startswith("relative_key")),
    },
)

# config.json, for the families that memfit's encoder runs.
_SIZES = CONFIG | Keys(
    "vocab_size hidden_size num_hidden_layers num_attention_heads max_position_embeddings",
    refused={"per_layer_config": Refused("memfit runs only models whose layers have the same settings")},
)
_ENCODER = _SIZES | Keys("tie_word_embeddings", refused={"is_causal": _only(False)})
_LAYERS = Keys(
    "intermediate_size hidden_act layer_norm_eps", "hidden_dropout_prob attention_probs_dropout_prob"
)
_LIKE_BERT = (_ENCODER | _LAYERS) | Keys(
    no_effect="embedding_size",
    refused={
        "is_decoder": _only(False),
        "add_cross_attention": _only(False),
        "position_embedding_type": _only("absolute"),
    },
)
_ROBERTA = _LIKE_BERT | Keys("type_vocab_size pad_token_id")
# In these families a decoder goes through transformers.
_OR_DECODER = (_SIZES | _LAYERS) | Keys(
    "tie_word_embeddings type_vocab_size is_decoder is_causal", refused={"add_cross_attention": _only(False)}
)
_ROTARY = Keys("rope_parameters rope_scaling partial_rotary_factor head_dim")
FAMILIES = {
    "bert": _LIKE_BERT | Keys("type_vocab_size", "pad_token_id"),
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
    "camembert": _OR_DECODER | Keys("pad_token_id", "embedding_size"),
    "electra": _OR_DECODER
    | Keys(
        "embedding_size",
        """pad_token_id summary_type summary_use_proj summary_activation summary_last_dropout
        summary_first_dropout summary_proj_to_labels""",
    ),
    # The pooler works only at the states' own width, whatever pooler_hidden_size says.
    "deberta-v2": (_SIZES | _LAYERS)
    | Keys(
        """tie_word_embeddings type_vocab_size embedding_size attention_head_size position_biased_input
        relative_attention pos_att_type share_att_key position_buckets max_relative_positions norm_rel_ebd
        conv_kernel_size conv_groups conv_act pooler_hidden_act legacy""",
        "pad_token_id pooler_hidden_size pooler_dropout cls_dropout",
    ),
    "mpnet": _LIKE_BERT | Keys("relative_attention_num_buckets", "pad_token_id"),
    # A table of sinusoids is stored with the weights, as a learned one is.
    "distilbert": _ENCODER
    | Keys(
        "dim n_layers n_heads hidden_dim activation",
        "sinusoidal_pos_embds dropout attention_dropout qa_dropout seq_classif_dropout pad_token_id",
    ),
    "modernbert": (_ENCODER | _ROTARY)
    | Keys(
        """intermediate_size hidden_activation norm_eps norm_bias attention_bias mlp_bias decoder_bias
        layer_types global_attn_every_n_layers local_attention sliding_window global_rope_theta
        local_rope_theta classifier_pooling classifier_bias classifier_activation""",
        """attention_dropout embedding_dropout mlp_dropout initializer_cutoff_factor deterministic_flash_attn
        sparse_prediction sparse_pred_ignore_index pad_token_id cls_token_id sep_token_id""",
    ),
    # From n_embd on, and where refused, these are the keys of its makers' code.
    "nomic_bert": (_ENCODER | _LAYERS | _ROTARY)
    | Keys(
        """type_vocab_size rope_theta n_embd n_head n_layer n_inner n_positions max_trained_positions
        layer_norm_epsilon rotary_emb_base rotary_scaling_factor qkv_proj_bias mlp_fc1_bias mlp_fc2_bias""",
        "pad_token_id",
        {
            "auto_map": _own_code("AutoModel", "modeling_hf_nomic_bert"),
            "activation_function": _only("swiglu"),
            "moe_every_n_layers": _only(0),
            "rotary_emb_fraction": _only(1),
            "rotary_emb_scale_base": _only(None),
            **dict.fromkeys(
                ("causal", "parallel_block", "prenorm", "rotary_emb_interleaved", "use_rms_norm", "norm_mlp"),
                _only(False),
            ),
        },
    ),
    "qwen3": (_SIZES | _ROTARY)
    | Keys(
        """intermediate_size num_key_value_heads hidden_act rms_norm_eps rope_theta attention_bias is_causal
        use_sliding_window sliding_window max_window_layers layer_types token_classification_bias""",
        "attention_dropout tie_word_embeddings pad_token_id",
    ),
}

# transformers has these classes only in Python, and they do not read tokenizer.json.
_PYTHON_TOKENIZERS = """Bartpho BertGeneration BertJapanese Bertweet BioGpt BlenderbotSmall ByT5 Canine Cpm
    CpmAnt CTRL Esm Flaubert FSMT GPTNeoXJapanese GPTSw3 M2M100 Marian MyT5 Perceiver Phobert PLBart
    ProphetNet RoCBert Tapas XLM"""
_IN_PYTHON = Refused(
    "that class splits texts in Python, and memfit cannot give its tokens. If the model has a tokenizer.json "
    "that does, name PreTrainedTokenizerFast in its place",
    lambda name: str(name).removesuffix("Tokenizer") not in _PYTHON_TOKENIZERS.split(),
)
# Other classes are followed. config.json may name the class where tokenizer_config.json does not.
TOKENIZER_CLASS = Keys(refused={"tokenizer_class": _IN_PYTHON})
# tokenizer_config.json. Any other key that ends in _token names a special token too. Nothing is padded, and
# a chat template is not applied.
TOKENIZER = Keys(
    """tokenizer_class model_max_length max_len truncation_side model_input_names split_special_tokens
    do_lower_case strip_accents keep_accents tokenize_chinese_chars add_prefix_space trim_offsets
    split_by_punct extra_ids add_bos_token add_eos_token added_tokens_decoder additional_special_tokens
    extra_special_tokens unk_token sep_token pad_token cls_token mask_token bos_token eos_token""",
    """padding_side pad_to_multiple_of pad_token_type_id max_length stride truncation_strategy errors
    do_basic_tokenize never_split clean_up_tokenization_spaces chat_template chat_control_tokens
    sanitize_control_tokens response_template response_schema processor_class name_or_path backend verbose
    files_loaded fix_mistral_regex
    clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output""",
    {
        "auto_map": _own_code("AutoTokenizer"),
        "fast_tokenizer_files": _OTHER_FILES,
        "init_inputs": Refused(_UNKNOWN.reason),
    },
)

# sentence_bert_config.json, or one of its older names. The two lengths are for encode_query and
# encode_document, and memfit follows encode.
TRANSFORMER = Keys(
    "max_seq_length do_lower_case modality_config module_output_name",
    """unpad_inputs backend query_length document_length processing_kwargs model_args model_kwargs
    config_args config_kwargs tokenizer_args processor_kwargs""",
    {
        "transformer_task": _only("feature-extraction", "sequence-classification"),
        "tokenizer_name_or_path": _OTHER_FILES,
        "query_expansion": Refused("models that give a vector for each token are not supported"),
    },
    closed=True,
)
# What that file hands on to the model, the config and the tokenizer, and to the tokenizer's calls.
HANDED_ON = Keys(
    no_effect="""trust_remote_code dtype torch_dtype attn_implementation add_pooling_layer padding
    padding_side pad_token pad_to_multiple_of""",
    closed=True,
)
MODALITIES = Keys(
    "text",
    refused={
        "message": Refused(
            "the model reads texts through a chat template, which memfit does not apply. To run it on plain "
            'texts, remove "message" from modality_config'
        )
    },
)
TEXT_MODALITY = Keys("method_output_name", refused={"method": _only("forward")})

# config_sentence_transformers.json.
SENTENCE_MODEL = Keys(
    "model_type prompts default_prompt_name truncate_dim",
    "__version__ requirements similarity_fn_name activation_fn keep_in_fp32_modules",
)

# Each module's config.json.
_ON_THE_VECTOR = dict.fromkeys(("module_input_name", "module_output_name"), _only("sentence_embedding"))
POOLING = Keys(
    """pooling_mode include_prompt pooling_mode_cls_token pooling_mode_max_tokens pooling_mode_mean_tokens
    pooling_mode_mean_sqrt_len_tokens pooling_mode_weightedmean_tokens pooling_mode_lasttoken""",
    "embedding_dimension word_embedding_dimension",
    closed=True,
)
DENSE = Keys(
    "in_features out_features bias activation_function",
    refused=_ON_THE_VECTOR | {"use_residual": _only(False)},
)
NORMALIZE = Keys(refused=_ON_THE_VECTOR)
