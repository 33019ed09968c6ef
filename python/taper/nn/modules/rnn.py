"""Recurrent layers and cells."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ... import _C
from ..._C import Tensor
from ...ops import aten
from .._checks import ArgumentError, check_probability, check_rank, choice
from .._packed_sequence import PackedSequence
from .utils import _add_parameter, _Layer

__all__ = ["GRU", "LSTM", "RNN", "GRUCell", "LSTMCell", "RNNBase", "RNNCell", "RNNCellBase"]

# The number of gates in each kind of layer. A weight stacks one block of `hidden_size` rows for each gate.
_GATES = {"RNN_TANH": 1, "RNN_RELU": 1, "GRU": 3, "LSTM": 4}


def _mode_of(nonlinearity: str) -> str:
    choice("nonlinearity", nonlinearity, "tanh", "relu")
    return f"RNN_{nonlinearity.upper()}"


class _Recurrent(_Layer):
    def reset_parameters(self) -> None:
        _C._nn.reset_uniformly(list(self.parameters()), self.hidden_size)

    def flatten_parameters(self) -> None:
        """Does nothing, because Taper's kernels do not need the weights in one buffer."""


class RNNBase(_Recurrent):
    __constants__ = (
        "input_size",
        "hidden_size",
        "num_layers",
        "bias",
        "batch_first",
        "dropout",
        "bidirectional",
    )

    def __init__(
        self,
        mode: str,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        choice("mode", mode, *_GATES)
        check_probability(dropout)
        if num_layers <= 0 or not 0 <= proj_size < hidden_size:
            raise ArgumentError(
                "hidden_size and num_layers must be positive, and proj_size less than hidden_size"
            )
        self.mode = mode
        self.input_size = input_size
        self.hidden_size = hidden_size
        self.num_layers = num_layers
        self.bias = bias
        self.batch_first = batch_first
        self.dropout = dropout
        self.bidirectional = bidirectional
        self.proj_size = proj_size
        self._all_weights: list[list[str]] = []
        rows = _GATES[mode] * hidden_size
        width = proj_size or hidden_size
        directions = ("", "_reverse") if bidirectional else ("",)
        for layer in range(num_layers):
            inputs = width * len(directions) if layer else input_size
            shapes: dict[str, tuple[int, ...]] = {"weight_ih": (rows, inputs), "weight_hh": (rows, width)}
            if bias:
                shapes.update(bias_ih=(rows,), bias_hh=(rows,))
            if proj_size:
                shapes.update(weight_hr=(proj_size, hidden_size))
            for direction in directions:
                self._all_weights.append([f"{name}_l{layer}{direction}" for name in shapes])
                for name, shape in zip(self._all_weights[-1], shapes.values()):
                    _add_parameter(self, name, shape, device, dtype)
        self.reset_parameters()

    @property
    def all_weights(self) -> list[list[Tensor]]:
        return [[getattr(self, name) for name in names] for names in self._all_weights]

    def check_input(self, input: Tensor, batch_sizes: Tensor | None) -> None:
        check_rank(type(self).__name__, input, 3 if batch_sizes is None else 2)
        if input.size(-1) != self.input_size:
            raise ArgumentError(
                f"the input must have {self.input_size} features, not the shape {input.shape}"
            )

    def get_expected_hidden_size(self, input: Tensor, batch_sizes: Tensor | None) -> tuple[int, int, int]:
        batch = input.size(0 if self.batch_first else 1) if batch_sizes is None else int(batch_sizes[0])
        return len(self._all_weights), batch, self.proj_size or self.hidden_size

    def _state_shapes(self, input: Tensor, batch_sizes: Tensor | None) -> list[tuple[int, int, int]]:
        hidden = self.get_expected_hidden_size(input, batch_sizes)
        return [hidden, (*hidden[:2], self.hidden_size)] if self.mode == "LSTM" else [hidden]

    def check_forward_args(self, input: Tensor, hidden: Any, batch_sizes: Tensor | None) -> None:
        self.check_input(input, batch_sizes)
        shapes = self._state_shapes(input, batch_sizes)
        found = [t.shape for t in (hidden if self.mode == "LSTM" else [hidden])]
        if found != shapes:
            raise ArgumentError(f"the {self.mode.lower()}'s state must have shapes {shapes}, not {found}")

    def permute_hidden(self, hx: Any, permutation: Tensor | None) -> Any:
        return hx if permutation is None else self._map_state(lambda t: t.index_select(1, permutation), hx)

    def _map_state(self, function: Callable[[Tensor], Tensor], hx: Any) -> Any:
        """Applies a function to the hidden state and, for an LSTM, to the cell state."""
        return tuple(map(function, hx)) if self.mode == "LSTM" else function(hx)

    def _run(
        self, input: Tensor, batch_sizes: Tensor | None, hx: Any, order: Tensor | None
    ) -> tuple[Tensor, Any]:
        """Runs a padded batch or, with `batch_sizes`, packed rows. `order` sorts a given state to match
        those.
        """
        is_lstm = self.mode == "LSTM"
        if hx is None:
            zeros = tuple(input.new_zeros(shape) for shape in self._state_shapes(input, batch_sizes))
            hx, order = zeros if is_lstm else zeros[0], None
        self.check_forward_args(input, hx, batch_sizes)
        weights = [weight for group in self.all_weights for weight in group]
        options = self.bias, self.num_layers, self.dropout, self.training, self.bidirectional
        operator = getattr(aten, self.mode.lower())
        if batch_sizes is None:
            output, *last = operator.input(input, hx, weights, *options, self.batch_first)
        else:
            output, *last = operator.data(
                input, batch_sizes, self.permute_hidden(hx, order), weights, *options
            )
        return output, tuple(last) if is_lstm else last[0]

    def forward(self, input: Any, hx: Any = None) -> tuple[Any, Any]:
        if isinstance(input, PackedSequence):
            data, last = self._run(input.data, input.batch_sizes, hx, input.sorted_indices)
            return PackedSequence(data, *input[1:]), self.permute_hidden(last, input.unsorted_indices)
        check_rank(type(self).__name__, input, 2, 3)
        if input.ndim == 3:
            return self._run(input, None, hx, None)
        batch_dim = 0 if self.batch_first else 1
        batched = None if hx is None else self._map_state(lambda t: t.unsqueeze(1), hx)
        output, last = self._run(input.unsqueeze(batch_dim), None, batched, None)
        return output.squeeze(batch_dim), self._map_state(lambda t: t.squeeze(1), last)


class RNN(RNNBase):
    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        self.nonlinearity = nonlinearity
        options = num_layers, bias, batch_first, dropout, bidirectional
        super().__init__(_mode_of(nonlinearity), input_size, hidden_size, *options, 0, device, dtype)


class GRU(RNNBase):
    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        options = num_layers, bias, batch_first, dropout, bidirectional
        super().__init__("GRU", input_size, hidden_size, *options, 0, device, dtype)


class LSTM(RNNBase):
    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        options = num_layers, bias, batch_first, dropout, bidirectional, proj_size
        super().__init__("LSTM", input_size, hidden_size, *options, device, dtype)

    def forward(self, input: Any, hx: Any = None) -> tuple[Any, tuple[Tensor, Tensor]]:
        return super().forward(input, None if hx is None else tuple(hx))

    def get_expected_cell_size(self, input: Tensor, batch_sizes: Tensor | None) -> tuple[int, int, int]:
        return self._state_shapes(input, batch_sizes)[1]


class RNNCellBase(_Recurrent):
    __constants__ = ("input_size", "hidden_size", "bias", "nonlinearity")

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool,
        num_chunks: int,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        self.input_size = input_size
        self.hidden_size = hidden_size
        self.bias = bias
        rows = num_chunks * hidden_size
        _add_parameter(self, "weight_ih", (rows, input_size), device, dtype)
        _add_parameter(self, "weight_hh", (rows, hidden_size), device, dtype)
        _add_parameter(self, "bias_ih", (rows,), device, dtype, bias)
        _add_parameter(self, "bias_hh", (rows,), device, dtype, bias)
        self.reset_parameters()

    def _batched(self, input: Tensor, state: Tensor | None) -> Tensor:
        """Returns the hidden or cell state with a batch dimension. A state that is not given is zero."""
        check_rank(type(self).__name__, input, 1, 2)
        if state is None:
            return input.new_zeros((input.size(0) if input.ndim == 2 else 1, self.hidden_size))
        return state if input.ndim == 2 else state.unsqueeze(0)

    def _step(self, cell: Any, input: Tensor, state: Any) -> Any:
        """Runs a cell operator. An input without a batch dimension is given one for the call."""
        weights = self.weight_ih, self.weight_hh, self.bias_ih, self.bias_hh
        if input.ndim == 2:
            return cell(input, state, *weights)
        result = cell(input.unsqueeze(0), state, *weights)
        return result.squeeze(0) if isinstance(result, Tensor) else tuple(t.squeeze(0) for t in result)


class RNNCell(RNNCellBase):
    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        nonlinearity: str = "tanh",
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(input_size, hidden_size, bias, _GATES[_mode_of(nonlinearity)], device, dtype)
        self.nonlinearity = nonlinearity

    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        cell = getattr(aten, f"{_mode_of(self.nonlinearity).lower()}_cell")
        return self._step(cell, input, self._batched(input, hx))


class GRUCell(RNNCellBase):
    def __init__(
        self, input_size: int, hidden_size: int, bias: bool = True, device: Any = None, dtype: Any = None
    ) -> None:
        super().__init__(input_size, hidden_size, bias, _GATES["GRU"], device, dtype)

    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        return self._step(aten.gru_cell, input, self._batched(input, hx))


class LSTMCell(RNNCellBase):
    def __init__(
        self, input_size: int, hidden_size: int, bias: bool = True, device: Any = None, dtype: Any = None
    ) -> None:
        super().__init__(input_size, hidden_size, bias, _GATES["LSTM"], device, dtype)

    def forward(self, input: Tensor, hx: tuple[Tensor, Tensor] | None = None) -> tuple[Tensor, Tensor]:
        parts = (None, None) if hx is None else hx
        return self._step(aten.lstm_cell, input, [self._batched(input, part) for part in parts])
