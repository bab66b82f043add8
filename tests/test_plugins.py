import pytest
import torch
from conftest import TINY
from torch import nn

import pocketlm
from pocketlm import PocketError
from pocketlm.config import mixers
from pocketlm.formats.reader import read_model
from pocketlm.nn.weights import backbone_of


def train_with(forward, corpus, folder, monkeypatch):
    class Mixer(nn.Module):
        def __init__(self, width):
            super().__init__()
            self.out = nn.Linear(width, width)
            nn.init.zeros_(self.out.weight)

    Mixer.forward = forward
    monkeypatch.setattr(mixers, "_registry", dict(mixers._registry))
    pocketlm.register_mixer("mine", Mixer)
    pocketlm.train(corpus, folder, mixer="mine", steps=60, set=TINY)


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda self, x, state, layout: (self.out(x.roll(-1, 1)), None), "not causal"),
        (lambda self, x, state, layout: (self.out(x.cumsum(1)), x), "from its state"),
        (lambda self, x, state, layout: self.out(x), "returns something else"),
        (lambda self, x: (x, None), r"TypeError.*forward\(x, state, layout\)"),
    ],
)
def test_a_faulty_mixer_is_refused_before_it_trains(forward, message, corpus, tmp_path, monkeypatch):
    with pytest.raises(PocketError, match=message):
        train_with(forward, corpus, tmp_path, monkeypatch)
    assert not list(tmp_path.iterdir())


def test_a_mixer_without_a_state_generates_as_its_whole_pass_does(corpus, tmp_path, monkeypatch):
    def delayed(self, x, state, layout):
        return self.out(nn.functional.pad(x, (0, 0, 1, -1))), None

    train_with(delayed, corpus, tmp_path, monkeypatch)
    stored = read_model(tmp_path)
    made = pocketlm.generate(tmp_path, "the fox", max_tokens=20, temperature=0, ignore_eos=True)["token_ids"]
    tokens = torch.tensor([[*stored.tokenizer.opened(stored.tokenizer.encode("the fox")).tolist(), *made]])
    assert backbone_of(stored)(tokens)[0][0, -21:-1].argmax(1).tolist() == made
