"""Loads a transformers model for a task, and gives it the plain inputs and results of that task."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

import taper

from ._options import Options
from ._sentence_modules import find_file

# The class that loads a model for each task. src/text/manifest.h has the tasks' inputs and results.
AUTO_CLASSES = {
    "embedding": "AutoModel",
    "reranking": "AutoModelForSequenceClassification",
    "text-classification": "AutoModelForSequenceClassification",
    "token-classification": "AutoModelForTokenClassification",
    "text-generation": "AutoModelForCausalLM",
    "text2text-generation": "AutoModelForSeq2SeqLM",
    "speech-to-text": "AutoModelForSpeechSeq2Seq",
    "ctc": "AutoModelForCTC",
    "object-detection": "AutoModelForObjectDetection",
}
_TASKS_OF_HEADS = {
    "ForSequenceClassification": "text-classification",
    "ForTokenClassification": "token-classification",
    "ForCTC": "ctc",
    "ForObjectDetection": "object-detection",
}
_MAIN_INPUTS = {"speech-to-text": "input_features", "ctc": "input_values", "object-detection": "pixel_values"}
# Packed execution tells the axes apart by their sizes in the example, so these differ and are unusual.
_BATCH = 2
_LENGTH = 11
_SOURCE_LENGTH = 13


def _architecture(config: Any) -> str:
    return (config.architectures or [""])[0]


def task_of(config: Any, num_labels: int | None) -> str:
    """Returns the task that a checkpoint was made for, or "tensors" if the text library has no such task."""
    architecture = _architecture(config)
    task = next((task for head, task in _TASKS_OF_HEADS.items() if architecture.endswith(head)), "")
    if not task and architecture.endswith(("Classification", "QuestionAnswering")):
        return "tensors"
    if not task and num_labels:
        can_classify_texts = (
            config.model_type in modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES
        )
        task = "text-classification" if can_classify_texts else "tensors"
    if task:
        is_reranker = task == "text-classification" and (num_labels or config.num_labels) == 1
        return "reranking" if is_reranker else task
    if architecture in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values():
        return "text-generation"
    if config.is_encoder_decoder and not architecture.endswith("EncoderModel"):
        if config.model_type in modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES:
            return "text2text-generation"
        if config.model_type in modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES:
            return "speech-to-text"
    # A checkpoint that was only pretrained, such as a masked language model, is wanted as an encoder.
    base = modeling_auto.MODEL_MAPPING.get(type(config), None)
    return "embedding" if getattr(base, "main_input_name", "input_ids") == "input_ids" else "tensors"


def _class_for(task: str, config: Any, num_labels: int | None) -> Any:
    if task == "embedding" and config.model_type in modeling_auto.MODEL_FOR_TEXT_ENCODING_MAPPING_NAMES:
        return transformers.AutoModelForTextEncoding  # Of a model such as T5, this loads the encoder alone.
    is_causal = _architecture(config) in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()
    if task == "text-generation" and is_causal:
        return getattr(transformers, _architecture(config))
    if task != "tensors":
        return getattr(transformers, AUTO_CLASSES[task])
    if _architecture(config).endswith(("Classification", "QuestionAnswering")):
        return getattr(transformers, _architecture(config))
    return transformers.AutoModelForImageClassification if num_labels else transformers.AutoModel


def load(name: str, config: Any, task: str, options: Options, subfolder: str) -> Any:
    """Returns the model in float32 and in eval mode. A head for other `num_labels` is made anew."""
    num_labels = options.num_labels
    settings: dict[str, Any] = {"dtype": torch.float32}
    # PyTorch's fused attention has no cap on the scores, and some releases of transformers drop it silently.
    if getattr(config.get_text_config(), "attn_logit_softcapping", None):
        settings["attn_implementation"] = "eager"
    if num_labels and num_labels != config.num_labels:
        config.num_labels = num_labels
        config.problem_type = None  # Whether it is a regression was a fact about the old head.
    model_class = _class_for(task, config, num_labels)
    if type(config) not in getattr(model_class, "_model_mapping", [type(config)]):
        raise taper.Error(f"transformers has no {config.model_type} model for the task {task}")
    if options.pretrained:
        model = model_class.from_pretrained(
            name, config=config, subfolder=subfolder, ignore_mismatched_sizes=bool(num_labels), **settings
        )
    else:
        build = getattr(model_class, "from_config", None) or model_class._from_config
        model = build(config, **settings)
        if model.can_generate() and find_file(name, subfolder, "generation_config.json"):
            model.generation_config = transformers.GenerationConfig.from_pretrained(name, subfolder=subfolder)
    wanted = _MAIN_INPUTS.get(task, "input_ids")
    if model.main_input_name != wanted and (task, model.main_input_name) != ("tensors", "pixel_values"):
        raise taper.Error(
            f"the model takes {model.main_input_name}, and the task {task} gives {wanted}. Export the model "
            "with taper.export.module and an example input"
        )
    return model.float().eval()


def token_ids(model: Any, *shape: int, seed: int = 0) -> Any:
    """Returns random ids of ordinary tokens. Some models treat padding, or an image's token, differently."""
    config = model.config.get_text_config()
    size = min(model.get_input_embeddings().weight.shape[0], 1000)
    settings = config.to_dict() | model.config.to_dict()
    special = [value for key, value in settings.items() if key.endswith(("token_id", "token_index"))]
    ordinary = torch.tensor([token for token in range(size) if token not in special] or [0])
    return ordinary[torch.randint(len(ordinary), shape, generator=torch.Generator().manual_seed(seed))]


def text_ids(model: Any, batch: int, length: int, seed: int = 0) -> Any:
    """Returns random ids for the main input. An encoder-decoder's classifier reads at the end token."""
    ids = token_ids(model, batch, length, seed=seed)
    if model.config.is_encoder_decoder and not model.can_generate() and hasattr(model, "classification_head"):
        ids[:, max(length - 3, 0)] = model.config.eos_token_id
    return ids


def _text_example(model: Any, length: int, token_types: bool) -> dict[str, Any]:
    """Returns two sequences, the second of which ends in 2 tokens of padding."""
    mask = (torch.arange(length) < torch.tensor([[length], [length - 2]])).long()
    inputs = {"input_ids": text_ids(model, _BATCH, length), "attention_mask": mask}
    if token_types:
        has_several_types = getattr(model.config, "type_vocab_size", 2) > 1
        inputs["token_type_ids"] = (torch.arange(length) >= length // 2) * mask * has_several_types
    return inputs


def takes_token_types(model: Any, tokenizer: Any) -> bool:
    """Returns whether a text model's config or tokenizer says that the model uses `token_type_ids`."""
    if "token_type_ids" not in inspect.signature(model.forward).parameters:
        return False
    if getattr(model.config, "type_vocab_size", 0) > 1:
        return True
    return tokenizer is not None and "token_type_ids" in tokenizer.model_input_names


def example_of(
    model: Any, task: str, token_types: bool, extractor: Any
) -> tuple[dict[str, Any], list[tuple[int, ...]]]:
    """Returns example inputs by name, and for each input the axes that may vary."""
    config = model.config
    if model.main_input_name == "pixel_values":
        side = getattr(config, "image_size", None) or 224
        size = (side, side) if isinstance(side, int) else tuple(side)
        if task != "object-detection":
            return {"pixel_values": torch.randn(_BATCH, getattr(config, "num_channels", 3), *size)}, [(0,)]
        return {"pixel_values": torch.randn(_BATCH, getattr(config, "num_channels", 3), 160, 224)}, [
            (0, 2, 3)
        ]
    if task == "ctc":
        return {"input_values": torch.randn(_BATCH, 8000)}, [(0, 1)]
    decoder_ids = {"decoder_input_ids": token_ids(model, _BATCH, _LENGTH, seed=1)}
    if task == "speech-to-text":
        features = torch.randn(_BATCH, extractor.feature_size, extractor.nb_max_frames)
        return {"input_features": features} | decoder_ids, [(0,), (0, 1)]
    if task == "text2text-generation":
        inputs = _text_example(model, _SOURCE_LENGTH, False) | decoder_ids
    else:
        inputs = _text_example(model, _LENGTH, token_types)
    return inputs, [(0, 1)] * len(inputs)


def plain_result(model: Any, inputs: Mapping[str, Any]) -> Any:
    """Calls the model's own `forward` with no cache, and returns a tensor or a pair of tensors."""
    forward = type(model).forward
    takes_flag = "use_cache" in inspect.signature(forward).parameters
    has_cache = takes_flag or hasattr(model.config.get_text_config(), "use_cache")
    outputs = forward(model, **inputs, **({"use_cache": False} if has_cache else {}))
    if "start_logits" in outputs:
        return outputs.start_logits, outputs.end_logits
    if "pred_boxes" in outputs:
        return outputs.logits, outputs.pred_boxes
    return outputs["logits" if "logits" in outputs else "last_hidden_state"]


def plain_forward(model: Any, names: Sequence[str]) -> Callable[..., Any]:
    """Returns a `forward` that takes the inputs in `names` by position, and returns plain tensors.

    It takes the place of the model's own `forward`. A wrapper around the model would rename the weights.
    """

    def run(**inputs: Any) -> Any:
        return plain_result(model, {name: inputs[name] for name in names})

    def of_images(pixel_values: Any) -> Any:
        return run(pixel_values=pixel_values)

    def of_samples(input_values: Any) -> Any:
        return run(input_values=input_values)

    def of_features(input_features: Any, decoder_input_ids: Any) -> Any:
        return run(input_features=input_features, decoder_input_ids=decoder_input_ids)

    def of_two_texts(input_ids: Any, attention_mask: Any = None, decoder_input_ids: Any = None) -> Any:
        return run(input_ids=input_ids, attention_mask=attention_mask, decoder_input_ids=decoder_input_ids)

    def of_text(input_ids: Any, attention_mask: Any = None, token_type_ids: Any = None) -> Any:
        return run(input_ids=input_ids, attention_mask=attention_mask, token_type_ids=token_type_ids)

    forwards: dict[str, Callable[..., Any]] = {
        "pixel_values": of_images,
        "input_values": of_samples,
        "input_features": of_features,
        "input_ids": of_two_texts if "decoder_input_ids" in names else of_text,
    }
    return forwards[names[0]]


def freeze_rotary_frequencies(model: Any) -> int | None:
    """Keeps rotary embeddings from changing their frequencies with the length, which cannot be traced.

    Returns the length up to which the model is unchanged, or None if it has no such embedding.
    """
    limits = []
    for module in model.modules():
        rope_type = getattr(module, "rope_type", None)
        if rope_type == "longrope":
            limits.append(module.config.rope_parameters["original_max_position_embeddings"])
            module.rope_type = "default"
        elif rope_type == "dynamic":
            limits.append(module.original_max_seq_len)
            module.rope_type = "default"
    return min(limits, default=None)
