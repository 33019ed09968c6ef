"""Shrinks the default configuration of any of transformers' text models, by the names of its settings."""

import re

import torch
import transformers as hf

VOCABULARY = 300
# Shorter than the sequences in tests.
WINDOW = 6
MOST_PARAMETERS = 30e6
# The first pattern that matches a setting's whole name gives its greatest value.
SIZES = {
    r".*vocab_size.*": VOCABULARY,
    r"(num_|n_)(local_|routed_)?experts|moe_num_experts": 4,
    r"num_experts_per_tok(en)?|moe_top_?k|moe_k|top_k_experts|zero_expert_num": 2,
    r"n_group|topk_group|num_expert_groups?|n_groups|mamba_n_?groups|n_shared_experts": 1,
    r"first_k_dense_replace|num_dense_layers|attn_layer_offset|expert_layer_offset": 1,
    r"attn_layer_period|expert_layer_period|full_attention_interval|sliding_window_pattern": 2,
    r"num_kv_shared_layers|num_nextn_predict_layers|num_mtp_layers": 0,
    r"(sliding_window|window|attention_window)(_size)?|attention_chunk_size|local_attention": WINDOW,
    r"index(er)?_(topk|budget)": 8,
    r"index(er)?_kv_heads": 1,
    r"index(er)?_(n_heads|num_heads|compress_ratio)": 2,
    r"(mamba|ssm)_(n|num)_heads|n_mamba_heads": 8,
    r".*(key_value|kv|key)_heads|kv_n_heads": 2,
    r".*heads|n_head": 4,
    r"qk_(rope|nope)_head_dim|rotary_dim": 8,
    r".*head_dim|.*head_size|d_kv|d_head|mamba_d_head|kv_channels|mamba_headdim": 16,
    r".*lora_rank|.*state_size|.*d_state|.*_rank|hidden_size_per_layer_input": 16,
    r".*chunk_size": 8,
    r"mamba_d_ssm": 128,
    r".*(intermediate_size|ffn_dim|ffn_hidden_size).*|d_ff|dff|n_inner|d_inner|hidden_dim": 96,
    r".*(hidden|embedding)_size|d_model|n_embd|dim|emb_dim|embed(ding)?_dim": 64,
    r"lru_width|word_embed_proj_dim": 64,
    r"adapter_(in_dim|out_dim|input_size|output_size)": 64,
}
# The defaults leave these unset for some models, which then do not run.
UNSET = r"head_dim|num_key_value_heads|num_experts_per_tok|n_(routed|shared)_experts|index(er)?_.*"
# The kinds whose default configuration does not run, or lacks a type of layer that their checkpoints have.
REPAIRS = {
    "bamba": {"attn_layer_indices": [1]},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"]},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mamba2": {"num_heads": 8},
    "xlstm": {"qk_dim_factor": 1.0},
    "xmod": {"default_language": "en_XX"},
}
LAYERS = r"(num_hidden|num|n|encoder|decoder|num_decoder|num_encoder)_layers?|num_blocks|depth"
TOKENS = {"pad": 0, "bos": 1, "eos": 2, "decoder_start": 1}


def _is_count(value):
    return type(value) is int


def _layers_of_every_type(settings, count):
    """Returns the indices of at least two layers, among which is every combination of per-layer settings."""
    lists = [value for value in settings.values() if isinstance(value, list) and len(value) == count]
    firsts = {repr([values[index] for values in lists]): index for index in reversed(range(count))}
    return sorted({0, min(1, count - 1), *sorted(firsts.values())[:6]})


def _shrunk(config, layers, derive, fill_unset=False):
    """Returns the settings to change. With `derive`, the class computes its per-layer lists itself."""
    settings = config.to_dict()
    changed = {}
    for key, value in settings.items():
        size = next((size for pattern, size in SIZES.items() if re.fullmatch(pattern, key)), None)
        if value is None and fill_unset and re.fullmatch(UNSET, key):
            changed[key] = size
        if key in config.sub_configs and getattr(config, key, None) is not None:
            part = getattr(config, key)
            changed[key] = type(part)(**_shrunk(part, layers, derive, fill_unset))
        elif key.endswith(("token_id", "token_index")) and value is not None:
            changed[key] = TOKENS.get(key.partition("_token")[0], VOCABULARY - 1)
        elif _is_count(value) and size is not None and value > size and key != "type_vocab_size":
            changed[key] = size
        elif _is_count(value) and re.fullmatch(LAYERS, key):
            changed[key] = min(value, layers)
    count = getattr(config, "num_hidden_layers", None)
    if _is_count(count) and count > 2 and not derive:
        kept = _layers_of_every_type(settings, count)
        for key, value in settings.items():
            if isinstance(value, list) and len(value) == count:
                changed[key] = [value[index] for index in kept]
            elif _is_count(value) and value == count and re.fullmatch(LAYERS, key):
                changed[key] = len(kept)
    # Some models need as many heads of keys as of queries.
    if (
        _is_count(heads := settings.get("num_attention_heads"))
        and settings.get("num_key_value_heads") == heads
    ):
        changed["num_key_value_heads"] = changed.get("num_attention_heads", heads)
    return changed


def _attempts(default):
    """Yields settings to try, the smallest first."""
    for layers, derive in ((2, False), (2, True), (4, True), (6, True)):
        changed = _shrunk(default, layers, derive)
        yield changed
        # The class may derive these from the others.
        yield {k: v for k, v in changed.items() if not re.search("head_dim|head_size|attention_hidden", k)}
        yield _shrunk(default, layers, derive, fill_unset=True)


def _layer_types(config):
    return set(getattr(config.get_text_config(), "layer_types", None) or ())


def _enlivened(model):
    """With the usual small weights, attention is nearly uniform, and a wrong position would go unnoticed."""
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.dim() > 1 and parameter.is_floating_point() and "A_log" not in name:
                parameter.normal_(std=0.12)
            elif not parameter.any() and parameter.is_floating_point():
                parameter.normal_(std=0.05)
    return model


def small_model(kind, auto_class, **settings):
    """Returns a model in eval mode that runs, has every type of layer of the default one, and is small."""
    errors = []
    default = hf.AutoConfig.for_model(kind)
    settings = REPAIRS.get(kind, {}) | settings
    for changed in _attempts(default):
        if auto_class is hf.AutoModelForCausalLM and hasattr(default, "is_decoder"):
            changed["is_decoder"] = True
        if default.is_encoder_decoder and auto_class is not hf.AutoModelForCausalLM:
            changed["decoder_start_token_id"] = TOKENS["decoder_start"]
        try:
            config = type(default)(**changed | settings)
            if "layer_types" not in settings and not _layer_types(config) >= _layer_types(default):
                raise ValueError("a type of layer is missing")
            with torch.device("meta"):
                count = sum(parameter.numel() for parameter in auto_class.from_config(config).parameters())
            if count > MOST_PARAMETERS:
                raise ValueError(f"the model still has {count} parameters")
            model = _enlivened(auto_class.from_config(config).float().eval())
            ids = torch.tensor([[*range(3, 14), TOKENS["eos"]]])
            decoder = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
            with torch.no_grad():
                result = model(input_ids=ids, **decoder)[0]
            if not 0 < result.abs().max() < torch.inf:
                raise ValueError("the result is degenerate")
            return model
        except Exception as error:
            errors.append(error)
    raise ValueError(f"{kind} does not shrink: {errors[2]!r}") from errors[2]
