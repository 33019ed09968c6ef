"""A class for each row of the library's table of layers, which builds, initializes and runs them."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

from .. import _C
from .._C import Tensor
from ..ops import aten
from . import functional
from ._containers import ModuleList
from ._module import Module, Parameter


class Layer(Module):
    _kind: str
    _settings: tuple[str, ...]
    _slots: tuple[str, ...]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._fill(*_C._build_layer(self._kind, args, kwargs)[1:])

    def _fill(self, settings: Any, parameters: Any, buffers: Any, children: Any) -> None:
        Module.__init__(self)
        self._parameters.update(parameters)
        self._buffers.update(buffers)
        self._modules.update((name, _made(*child)) for name, child in children.items())
        # Scripts take any `bias` for a tensor, but for a recurrent layer's.
        hidden = {*parameters, *buffers, *children} | (set() if "hidden_size" in settings else {"bias"})
        settings = {name: value for name, value in settings.items() if name not in hidden}
        vars(self).update(settings, _settings=tuple(settings), _slots=(*parameters, *buffers))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return _C._run_layer(self, args, kwargs)

    def extra_repr(self) -> str:
        return ", ".join(
            f"{name}={getattr(self, name)!r}" for name in self._settings if name not in self._modules
        )


class _WithWeights(Layer):
    def reset_parameters(self) -> None:
        _C._reset_layer(self)


def _made(kind: str, *parts: Any) -> Module:
    if kind == "Sequential":
        return ModuleList(_made(*child) for child in parts[3].values())
    layer = CLASSES[kind].__new__(CLASSES[kind])
    layer._fill(*parts)
    return layer


class Identity(Layer):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()

    def forward(self, input: Any) -> Any:
        return input


class Embedding(_WithWeights):
    @classmethod
    def from_pretrained(
        cls, embeddings: Tensor, freeze: bool = True, padding_idx: int | None = None
    ) -> Embedding:
        layer = cls(*embeddings.shape, padding_idx)
        layer.weight = Parameter(embeddings, not freeze)
        return layer


class _Recurrent(_WithWeights):
    def flatten_parameters(self) -> None:
        """There is nothing to flatten on a CPU."""


class _Activated(Layer):
    """Its activation may be a function or a module, as well as a name."""

    _place = 4

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        activation = args[self._place] if len(args) > self._place else kwargs.get("activation")
        if callable(activation):
            args = tuple("relu" if arg is activation else arg for arg in args)
            kwargs.pop("activation", None)
        super().__init__(*args, **kwargs)
        for module in list(self.modules()) if callable(activation) else ():
            if isinstance(module, _Activated):
                module.activation = copy.deepcopy(activation)


class Transformer(_Activated):
    _place = 6

    def __init__(
        self, *args: Any, custom_encoder: Any = None, custom_decoder: Any = None, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        for name, custom in (("encoder", custom_encoder), ("decoder", custom_decoder)):
            if custom is not None:
                self.add_module(name, custom)

    @staticmethod
    def generate_square_subsequent_mask(sz: int, device: Any = None, dtype: Any = None) -> Tensor:
        return aten.full([sz, sz], float("-inf"), dtype=dtype, device=device).triu(1)


class _Stack(Layer):
    def _stack(self, layer: Module, count: int, norm: Module | None) -> None:
        Layer.__init__(self, count)
        self.layers = ModuleList(copy.deepcopy(layer) for _ in range(count))
        self.norm = norm


class TransformerEncoder(_Stack):
    def __init__(
        self,
        encoder_layer: Module,
        num_layers: int,
        norm: Module | None = None,
        enable_nested_tensor: bool = True,
        mask_check: bool = True,
    ) -> None:
        self._stack(encoder_layer, num_layers, norm)


class TransformerDecoder(_Stack):
    def __init__(self, decoder_layer: Module, num_layers: int, norm: Module | None = None) -> None:
        self._stack(decoder_layer, num_layers, norm)


class Unflatten(Module):
    def __init__(self, dim: int, unflattened_size: Sequence[int]) -> None:
        super().__init__()
        self.dim, self.unflattened_size = dim, unflattened_size

    def forward(self, input: Tensor) -> Tensor:
        return input.unflatten(self.dim, self.unflattened_size)


class Upsample(Module):
    def __init__(
        self,
        size: Any = None,
        scale_factor: Any = None,
        mode: str = "nearest",
        align_corners: bool | None = None,
    ) -> None:
        super().__init__()
        self.size, self.scale_factor, self.mode, self.align_corners = size, scale_factor, mode, align_corners

    def forward(self, input: Tensor) -> Tensor:
        return functional.interpolate(input, self.size, self.scale_factor, self.mode, self.align_corners)


def _class_for(kind: str, signature: str, inputs: str, has_weights: bool) -> type[Layer]:
    base = (
        _Recurrent
        if "hidden_size" in signature
        else _Activated
        if "activation" in signature
        else _WithWeights
        if has_weights
        else Layer
    )
    made: type[Layer] = globals().get(kind) or type(kind, (base,), {})
    made._kind, made.__module__ = kind, "taper.nn"
    made.__doc__ = f"{kind}({signature.replace(' ', ', ')})({inputs.replace(' ', ', ')}), as in PyTorch."
    return made


CLASSES = {kind: _class_for(kind, *row) for kind, row in _C._layers.items() if kind != "Sequential"}
