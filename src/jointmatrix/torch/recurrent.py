"""PyTorch's recurrent layers and cells, on a given `linear`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partialmethod
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import dropout

State = list[Tensor]  # h, and for an LSTM c
# It takes the input's product, the product of h, and the state.
Gates = Callable[[Tensor, Tensor, State], State]


def _lstm(x: Tensor, h: Tensor, state: State) -> State:
    i, f, g, o = (x + h).chunk(4, -1)
    c = f.sigmoid() * state[1] + i.sigmoid() * g.tanh()
    return [o.sigmoid() * c.tanh(), c]


def _gru(x: Tensor, h: Tensor, state: State) -> State:
    (x_reset, x_update, x_new), (h_reset, h_update, h_new) = x.chunk(3, -1), h.chunk(3, -1)
    new = (x_new + (x_reset + h_reset).sigmoid() * h_new).tanh()
    return [(state[0] - new) * (x_update + h_update).sigmoid() + new]


def _tanh(x: Tensor, h: Tensor, state: State) -> State:
    return [(x + h).tanh()]


def _relu(x: Tensor, h: Tensor, state: State) -> State:
    return [(x + h).relu()]


def _as_state(hx: Tensor | Sequence[Tensor]) -> State:
    return [hx] if isinstance(hx, Tensor) else [*hx]


@dataclass(frozen=True)
class Recurrent:
    linear: Callable[[Tensor, Tensor, Tensor | None], Tensor]

    def _cell(
        self,
        gates: Gates,
        input: Tensor,
        hx: Tensor | Sequence[Tensor],
        w_ih: Tensor,
        w_hh: Tensor,
        b_ih: Tensor | None = None,
        b_hh: Tensor | None = None,
    ) -> Tensor | tuple[Tensor, ...]:
        state = _as_state(hx)
        state = gates(self.linear(input, w_ih, b_ih), self.linear(state[0], w_hh, b_hh), state)
        return state[0] if len(state) == 1 else tuple(state)

    def _layers(self, gates: Gates, input: Tensor, *rest: Any) -> tuple[Tensor, ...]:
        """A packed sequence has its batch sizes after the data; a padded one has `batch_first` at the end."""
        if not isinstance(rest[2], bool):
            return self._packed(gates, input, rest[0].tolist(), *rest[1:])
        *options, batch_first = rest
        x = input.transpose(0, 1) if batch_first else input
        output, *last = self._packed(gates, x.flatten(0, 1), [x.shape[1]] * x.shape[0], *options)
        output = torch.unflatten(output, 0, x.shape[:2])
        return output.transpose(0, 1) if batch_first else output, *last

    def _packed(
        self,
        gates: Gates,
        x: Tensor,
        sizes: list[int],
        hx: Tensor | Sequence[Tensor],
        params: Sequence[Tensor],
        has_biases: bool,
        num_layers: int,
        dropout_p: float,
        train: bool,
        bidirectional: bool,
    ) -> tuple[Tensor, ...]:
        directions, lasts = 1 + bidirectional, []
        each = len(params) // (num_layers * directions)
        for layer in range(num_layers):
            x, outputs = dropout(x, dropout_p, train) if layer else x, []
            for number in range(layer * directions, (layer + 1) * directions):
                w_ih, w_hh, *rest = params[number * each : (number + 1) * each]
                b_ih, b_hh = rest[:2] if has_biases else (None, None)
                order = -1 if number % directions else 1
                state, steps = [part[number] for part in _as_state(hx)], []
                for products in self.linear(x, w_ih, b_ih).split(sizes)[::order]:  # type: ignore[no-untyped-call]
                    active = [part[: len(products)] for part in state]
                    active = gates(products, self.linear(active[0], w_hh, b_hh), active)
                    if len(rest) % 2:
                        active[0] = self.linear(active[0], rest[-1], None)  # an LSTM's projection
                    steps.append(active[0])
                    state = [torch.cat([new, old[len(new) :]]) for new, old in zip(active, state)]
                outputs.append(torch.cat(steps[::order]))
                lasts.append(state)
            x = torch.cat(outputs, -1)
        return x, *map(torch.stack, zip(*lasts))

    lstm, lstm_cell = partialmethod(_layers, _lstm), partialmethod(_cell, _lstm)
    gru, gru_cell = partialmethod(_layers, _gru), partialmethod(_cell, _gru)
    rnn_tanh, rnn_tanh_cell = partialmethod(_layers, _tanh), partialmethod(_cell, _tanh)
    rnn_relu, rnn_relu_cell = partialmethod(_layers, _relu), partialmethod(_cell, _relu)
