"""Timing training steps inside this process."""

import numpy as np
import torch

from pocketlm.config.overrides import build_run, with_preset
from pocketlm.lab import timing
from pocketlm.nn import Backbone
from pocketlm.training.loop import Trainer
from pocketlm.training.machine import Machine
from pocketlm.training.next_token import NextToken


def rate(step, tokens):
    def work():
        step()
        return tokens

    return timing.rate(work, seconds=1)


def trainer_of(settings, device="cpu"):
    """The product's own trainer, on random tokens."""
    run, device = build_run(with_preset(settings | {"steps": 10**9})), torch.device(device)
    objective = NextToken(np.random.default_rng(0).integers(1, run.model.vocab_size, 2**18), 0, run, device)
    return Trainer(Backbone(run.model), objective, run.training, Machine.for_run(run.training, device))
