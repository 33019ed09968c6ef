"""Compares a draft, as the text library runs it, with transformers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

import taper

from . import _tasks, _text_files
from ._draws import to_taper, to_torch
from ._outcomes import IN_TAPER, check_value

# The lengths of the sequences in one batch. The last is longer than a page of the cache.
_LENGTHS = (1, 6, 37)


class Differs(taper.Error):
    """The text library refuses the file, or its results are not transformers'."""


def check_tokenizer(tokenizer: Any, files: Mapping[str, str], task: str) -> None:
    pass


class ModelCheck:
    """Runs a draft's task on inputs of several lengths, alone and in one batch."""

    def __init__(self, model: Any, tokenizer: Any, extractor: Any, manifest: Mapping[str, Any]) -> None:
        self.model = model
        self.tokenizer = tokenizer
        self.extractor = extractor
        self.manifest = manifest

    def run(self, draft: str, input_names: Sequence[str]) -> None:
        pass
