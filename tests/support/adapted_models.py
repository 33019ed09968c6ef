"""Small models with each kind of layer that takes an adapter, and PEFT's adapters for them."""

import copy
import warnings

import peft
import torch
import transformers as hf
from torch import nn

import taper
from oracle import to_taper, to_torch
from small_configs import VOCABULARY, small_model


class Logits(nn.Module):
    """A language model's own modules, under their own names, with a `forward` that gives only the logits."""

    def __init__(self, model):
        super().__init__()
        for name, child in model.named_children():
            self.add_module(name, child)

    def forward(self, ids):
        body, head = self.children()
        return head(body(ids, use_cache=False)[0])


class Mixed(nn.Module):
    """It has a tied head, a layer that is called twice, and two modules whose names end in "fc"."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, 32, padding_idx=1)
        self.conv = nn.Conv1d(32, 32, 3, padding=2, dilation=2)
        self.attention = nn.MultiheadAttention(32, 2, batch_first=True)
        self.fc = nn.Linear(32, 32)
        self.block = nn.ModuleDict({"fc": nn.Linear(32, 32), "norm": nn.LayerNorm(32)})
        self.head = nn.Linear(32, VOCABULARY)
        self.head.weight = self.embed.weight

    def forward(self, ids):
        x = self.conv(self.embed(ids).mT).mT
        x = x + self.attention(x, x, x)[0]
        x = self.fc(self.fc(x.transpose(0, 1)).tanh()).transpose(0, 1)
        return self.head(self.block.norm(self.block.fc(x)))


def build(kind):
    torch.manual_seed(0)
    if kind == "mixed":
        return Mixed().eval()
    # PyTorch cannot decompose GPT-2 with its fused attention.
    settings = (
        dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0) | {"attn_implementation": "eager"}
        if kind == "gpt2"
        else {}
    )
    return Logits(small_model(kind, hf.AutoModelForCausalLM, tie_word_embeddings=True, **settings)).eval()


def token_ids(batch=3, length=7, seed=0):
    return torch.randint(VOCABULARY, (batch, length), generator=torch.Generator().manual_seed(seed))


def export(model, path, decompose=False):
    sizes = (dict.fromkeys((0, 1), torch.export.Dim.AUTO),)
    program = torch.export.export(model, (token_ids(2, 5),), dynamic_shapes=sizes)
    torch.export.save(program.run_decompositions() if decompose else program, path)
    return path


def with_peft(model, **settings):
    """Returns a copy of the model with PEFT's adapters, whose parameters are all random."""
    with warnings.catch_warnings(action="ignore"):
        adapted = peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(**settings))
    with torch.no_grad():
        for parameter in adapted.parameters():
            if parameter.requires_grad:
                parameter.normal_(std=0.1)
    return adapted.eval()


def trained_parameters(program):
    return {name: parameter for name, parameter in program.named_parameters() if parameter.requires_grad}


def randomize(program, std=0.1):
    """Stands for training: it gives each parameter that requires grad random values."""
    taper.manual_seed(1)
    with taper.no_grad():
        for parameter in trained_parameters(program).values():
            parameter.normal_(std=std)
    return program


def logits_of(program, ids):
    with taper.no_grad():
        return to_torch(program(to_taper(ids)))
