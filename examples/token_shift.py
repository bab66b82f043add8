"""A mixer in a file of its own: each token blends in the one before it.

pocketlm train notes.txt --out shifted --plugin examples/token_shift.py --mixer shift,attention
"""

import torch
from torch import nn

import pocketlm
from pocketlm.nn import Layout


class ShiftSettings(pocketlm.MixerSettings):
    initial_gain: float = 0.5


class TokenShift(nn.Module):
    """Its state is the last token's input, [batch, 1, width]."""

    def __init__(self, width, initial_gain=0.5):
        super().__init__()
        self.gain = nn.Parameter(torch.full((width,), initial_gain))
        self.out = nn.Linear(width, width, bias=False)

    def forward(self, x, state=None, layout=None):
        layout = layout or Layout.plain(x.shape[0], x.shape[1], x.device)
        nothing = torch.zeros_like(x[:, :1])
        # Shifted by two, a parent of -1 lands on the state, and no parent at all on the zeros.
        rows = torch.cat([nothing, nothing if state is None else state, x], 1)

        def at(index):
            return rows.take_along_dim((index + 2).clamp(min=0)[..., None], 1)

        return self.out(x + self.gain * at(layout.parent)), at(layout.last[:, None])


pocketlm.register_mixer("shift", TokenShift, ShiftSettings, branches=True)  # it goes by `parent` alone
