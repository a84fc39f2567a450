"""For each key in `memfit.models.keys`, a value other than the usual one."""

_DYNAMIC = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 50.0}
_YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 32}
_SLIDING = {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1}
_RELATIVE = {"relative_attention": True, "pos_att_type": ["c2p", "p2c"]}
_WITH_RELATIVE = "share_att_key position_buckets max_relative_positions norm_rel_ebd"
_DROPOUTS = """classifier_dropout hidden_dropout_prob attention_probs_dropout_prob dropout attention_dropout
    qa_dropout seq_classif_dropout embedding_dropout mlp_dropout pooler_dropout cls_dropout
    summary_last_dropout summary_first_dropout"""
_TRUE = """output_hidden_states output_attentions is_encoder_decoder gradient_checkpointing is_decoder
    add_cross_attention sinusoidal_pos_embds norm_bias attention_bias mlp_bias classifier_bias is_causal
    deterministic_flash_attn sparse_prediction causal parallel_block prenorm rotary_emb_interleaved
    use_rms_norm norm_mlp relative_attention share_att_key summary_proj_to_labels"""

CONFIG = {
    **dict.fromkeys(_DROPOUTS.split(), 0.5),
    **dict.fromkeys(_TRUE.split(), True),
    **dict.fromkeys(("return_dict", "use_cache", "tie_word_embeddings", "decoder_bias"), False),
    **dict.fromkeys(("legacy", "position_biased_input", "summary_use_proj"), False),
    **dict.fromkeys(("hidden_act", "activation", "hidden_activation", "classifier_activation"), "relu"),
    **dict.fromkeys(("layer_norm_eps", "norm_eps", "rms_norm_eps", "layer_norm_epsilon"), 0.5),
    **dict.fromkeys(("rope_theta", "global_rope_theta", "local_rope_theta", "rotary_emb_base"), 5.0),
    **dict.fromkeys(("hidden_size", "dim", "n_embd"), 48),
    **dict.fromkeys(("num_hidden_layers", "n_layers", "n_layer"), 3),
    **dict.fromkeys(("num_attention_heads", "n_heads", "n_head"), 2),
    **dict.fromkeys(("intermediate_size", "hidden_dim", "n_inner"), 40),
    **dict.fromkeys(("max_position_embeddings", "n_positions", "max_trained_positions"), 80),
    **dict.fromkeys(("bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id", "pad_token_id"), 7),
    **dict.fromkeys(("dtype", "torch_dtype"), "bfloat16"),
    **dict.fromkeys(("initializer_range", "initializer_cutoff_factor"), 0.5),
    **dict.fromkeys(("qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias"), False),
    "_attn_implementation": "eager",
    "_name_or_path": "another",
    "activation_function": "gelu",
    "architectures": ["OwnModel"],
    "attention_head_size": 8,  # transformers fails on any but the usual one
    "auto_map": {"AutoModel": "modeling_own.OwnModel"},
    "chunk_size_feed_forward": 1,
    "classifier_pooling": "mean",
    "configuration_files": ["config.4.0.0.json"],
    "conv_act": "relu",
    "conv_groups": 2,
    "conv_kernel_size": 3,
    "embedding_size": 16,
    "global_attn_every_n_layers": 1,
    "head_dim": 16,
    "id2label": {"0": "a", "1": "b", "2": "c"},
    "label2id": {"LABEL_0": 1, "LABEL_1": 0},
    "layer_types": ["sliding_attention", "full_attention"],
    "local_attention": 2,
    "max_relative_positions": 9,
    "max_window_layers": 0,
    "moe_every_n_layers": 2,
    "norm_rel_ebd": "Layer_Norm | other",
    "num_key_value_heads": 1,
    "num_labels": 4,
    "partial_rotary_factor": 0.5,
    "per_layer_config": {"1": {"intermediate_size": 8}},
    "pooler_hidden_act": "tanh",
    "pooler_hidden_size": 32,
    "pos_att_type": "P2C | c2p",
    "position_buckets": 8,
    "position_embedding_type": "relative_key",
    "problem_type": "single_label_classification",
    "pruned_heads": {"0": [1]},
    "quantization_config": {"quant_method": "fp8"},
    "relative_attention_num_buckets": 40,
    "rope_parameters": _DYNAMIC,
    "rope_scaling": _YARN,
    "rotary_emb_fraction": 0.5,
    "rotary_emb_scale_base": 512,
    "rotary_scaling_factor": 2.0,
    "sbert_ce_default_activation_function": "torch.nn.Identity",
    "sentence_transformers": {"activation_fn": "torch.nn.Identity"},
    "sliding_window": 1,
    "sparse_pred_ignore_index": 3,
    "summary_activation": "tanh",
    "summary_type": "mean",
    "token_classification_bias": False,
    "tokenizer_class": "DistilBertTokenizer",
    "transformers_version": "4.0.0",
    "transformers_weights": "other.safetensors",
    "type_vocab_size": 3,
    "use_sliding_window": True,
    "vocab_size": 200,
}
_BY_LAYER = {"full_attention": {"rope_type": "default", "rope_theta": 5.0}, "sliding_attention": _DYNAMIC}
# Where a family takes another value, or needs other keys to go with it.
BY_FAMILY = {
    ("modernbert", "rope_parameters"): {"rope_parameters": _BY_LAYER},
    ("modernbert", "rope_scaling"): {"rope_parameters": _BY_LAYER, "rope_scaling": {"rope_type": "default"}},
    ("modernbert", "head_dim"): {"head_dim": 8},
    ("modernbert", "partial_rotary_factor"): {"partial_rotary_factor": 1.0},
    ("qwen3", "is_causal"): {"is_causal": False},
    ("qwen3", "tie_word_embeddings"): {"tie_word_embeddings": True},
    **{("qwen3", key): _SLIDING | {key: CONFIG[key]} for key in (*_SLIDING, "layer_types")},
    **{("deberta-v2", key): _RELATIVE | {key: CONFIG[key]} for key in (*_RELATIVE, *_WITH_RELATIVE.split())},
    **{("deberta-v2", key): {"conv_kernel_size": 3, key: CONFIG[key]} for key in ("conv_act", "conv_groups")},
}
# transformers ignores the keys of NomicBERT's makers. These are its own for the same settings.
PORTED = {
    "n_embd": "hidden_size",
    "n_head": "num_attention_heads",
    "n_layer": "num_hidden_layers",
    "n_inner": "intermediate_size",
    "max_trained_positions": "max_position_embeddings",
    "layer_norm_epsilon": "layer_norm_eps",
    "rotary_emb_base": "rope_theta",
}
# The task in which a key shows, if that is not `embed`.
TASKS = {
    **dict.fromkeys(("id2label", "label2id", "num_labels", "problem_type", "classifier_pooling"), "classify"),
    **dict.fromkeys(("classifier_bias", "classifier_activation", "classifier_dropout"), "classify"),
    **dict.fromkeys(("tie_word_embeddings", "decoder_bias", "sparse_prediction"), "fill-mask"),
    **dict.fromkeys(("pooler_hidden_act", "pooler_hidden_size", "summary_type"), "classify"),
    "legacy": "fill-mask",
    "token_classification_bias": "ner",
}

_FLAGS = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
TOKENIZER = [
    *({f"{role}_token": "ab"} for role in ("unk", "sep", "pad", "cls", "mask", "bos", "eos", "own")),
    {"mask_token": {"__type": "AddedToken", "content": "zed", **_FLAGS, "lstrip": True}},
    {"mask_token": None},
    *({"tokenizer_class": name} for name in ("PreTrainedTokenizerFast", "OwnTokenizer", "PhobertTokenizer")),
    *({key: True} for key in ("split_special_tokens", "keep_accents", "add_bos_token", "add_eos_token")),
    *({key: value} for key in ("strip_accents", "add_prefix_space") for value in (True, False, None)),
    *({key: False} for key in ("do_lower_case", "tokenize_chinese_chars", "trim_offsets")),
    *({key: True} for key in ("split_by_punct", "do_lower_case")),
    {"model_max_length": 12},
    {"max_len": 12},
    {"truncation_side": "left"},
    {"model_input_names": ["input_ids", "attention_mask"]},
    {"model_input_names": ["input_ids", "token_type_ids", "attention_mask"]},
    {"added_tokens_decoder": {}},
    {"added_tokens_decoder": {"900": {"content": "zed", **_FLAGS, "normalized": True, "special": False}}},
    {"additional_special_tokens": ["zed"]},
    {"extra_special_tokens": ["zed", "ab"]},
    {"extra_special_tokens": {"own_token": "zed"}},
    {"auto_map": {"AutoTokenizer": ["tokenization_own.OwnTokenizer", None]}},
    {"fast_tokenizer_files": ["tokenizer.4.0.0.json"]},
    {"init_inputs": ["vocab.txt"]},
    # The rest have no effect.
    {"padding_side": "left", "pad_to_multiple_of": 8, "pad_token_type_id": 1},
    {"max_length": 9, "stride": 2, "truncation_strategy": "only_first"},
    {"do_basic_tokenize": False, "never_split": ["Ab,"], "errors": "ignore", "extra_ids": 0},
    {"chat_template": "ab {{ messages }}", "chat_control_tokens": ["ab"], "sanitize_control_tokens": True},
    {"response_template": {}, "response_schema": {}, "processor_class": "Own", "name_or_path": "another"},
    {"backend": "other", "verbose": True, "files_loaded": ["a"], "fix_mistral_regex": True},
    {"clean_up_tokenization_spaces": True},
    {"clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output": True},
]
# What tokenizer.json may say that its class does not.
TOKENIZER_JSON = {
    "normalizer": {"type": "Sequence", "normalizers": [{"type": "NFKD"}, {"type": "Lowercase"}]},
    "pre_tokenizer": {"type": "Whitespace"},
    "post_processor": None,
    "truncation": {"direction": "Left", "max_length": 5, "strategy": "LongestFirst", "stride": 0},
    "added_tokens": [{"id": 900, "content": "zed", **_FLAGS, "rstrip": True}],
    "model": {"max_input_chars_per_word": 3, "ignore_merges": True},
}
OLDER_FILES = {
    "special_tokens_map.json": {"sep_token": "ab", "additional_special_tokens": ["zed"]},
    "added_tokens.json": {"zed": 900},
}

_TEXT = {"method": "forward", "method_output_name": "last_hidden_state"}
_FLAGGED = (
    "cls_token",
    "max_tokens",
    "mean_tokens",
    "mean_sqrt_len_tokens",
    "weightedmean_tokens",
    "lasttoken",
)
# By file. Pooling is followed by Dense, then by Normalize.
MODULES = {
    "sentence_bert_config.json": [
        {"max_seq_length": 9},
        {"do_lower_case": True},
        {"modality_config": {"text": _TEXT, "image": _TEXT}},
        {"modality_config": {"text": _TEXT | {"method_output_name": ["hidden_states", -2]}}},
        {"modality_config": {"text": _TEXT | {"method": "get_text_features"}}},
        {"modality_config": {"text": _TEXT, "message": _TEXT}},
        {"module_output_name": "sentence_embedding"},
        {"unpad_inputs": False, "backend": "onnx", "query_length": 8, "document_length": 8},
        {"processing_kwargs": {"text": {"padding": "max_length", "pad_to_multiple_of": 8}}},
        {"processing_kwargs": {"common": {"max_length": 8}}},
        {"model_args": {"trust_remote_code": True, "attn_implementation": "eager", "torch_dtype": "float32"}},
        {"model_kwargs": {"add_pooling_layer": False, "dtype": "float32"}},
        {"model_kwargs": {"variant": "other"}},
        *({name: {"hidden_act": "relu"}} for name in ("config_args", "config_kwargs")),
        {"tokenizer_args": {"do_lower_case": True}},
        {"processor_kwargs": {"padding_side": "right", "pad_token": "[MASK]"}},
        {"transformer_task": "fill-mask"},
        {"tokenizer_name_or_path": "another"},
        {"query_expansion": {"length": 8}},
        {"from_a_later_version": 1},
    ],
    "config_sentence_transformers.json": [
        {"model_type": "SparseEncoder"},
        {"prompts": {"ask": "ab ab "}, "default_prompt_name": "ask"},
        {"truncate_dim": 4},
        {"__version__": {}, "requirements": None, "similarity_fn_name": "dot"},
        {"activation_fn": "torch.nn.Tanh", "keep_in_fp32_modules": []},
    ],
    "1_Pooling/config.json": [
        {"pooling_mode": "max", "pooling_mode_cls_token": True},
        *({f"pooling_mode_{name}": True} for name in _FLAGGED),
        {"include_prompt": False},
        {"embedding_dimension": 7},
        {"word_embedding_dimension": 7},
        {"from_a_later_version": 1},
    ],
    "2_Dense/config.json": [
        *({"activation_function": f"torch.nn.{name}"} for name in ("GELU", "SiLU", "Sigmoid", "Softsign")),
        {"in_features": 7},
        {"out_features": 8, "bias": True},
        {"use_residual": True},
        {"module_input_name": "token_embeddings"},
        {"module_output_name": "other"},
    ],
    "3_Normalize/config.json": [{"module_input_name": "token_embeddings"}, {"module_output_name": "other"}],
}
