import random
import re

import pytest
import torch
from hypothesis import settings

import pocketlm
from pocketlm.config.model import ModelConfig
from pocketlm.data.tokenizer_kinds import ByteTokenizer
from pocketlm.formats.folder import save_folder
from pocketlm.nn import Backbone
from pocketlm.nn.weights import to_arrays

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")

WORDS = re.findall(
    r"\S+", "the a red old quiet fox dog river house sees finds likes near under café naïve 雨 山 🙂"
)


def prose(words, seed=0):
    """Sentences in which each word narrows down the next, so that a small model has something to learn."""
    rng, index, parts = random.Random(seed), 0, []
    for count in range(1, words + 1):
        index = (3 * index + rng.choice((1, 2, 7))) % len(WORDS)
        parts.append(WORDS[index] + (".\n" if count % 9 == 0 else " "))
    return "".join(parts)


def random_model(**settings):
    """A backbone with no weight at its starting value, so that every one of them matters."""
    torch.manual_seed(0)
    model = Backbone(ModelConfig.parse({"width": 40, "layers": 2, "context": 80} | settings).resolved())
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.1 * torch.randn_like(weight)
    return model.eval()


def saved(model, folder):
    save_folder(folder, model.config, ByteTokenizer(), to_arrays(model.state_dict()))
    return folder


TINY = {"width": 32, "layers": 2, "context": 32, "batch_size": 4, "vocab_size": 300}


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "corpus.txt"
    path.write_text(prose(6000), encoding="utf-8")
    return path


@pytest.fixture(scope="session")
def float_model(corpus, tmp_path_factory):
    out = tmp_path_factory.mktemp("float")
    pocketlm.train(corpus, out, steps=150, set=TINY, device="cpu")
    return out


@pytest.fixture(scope="session")
def ternary_model(corpus, tmp_path_factory):
    out = tmp_path_factory.mktemp("ternary")
    pocketlm.train(corpus, out, steps=150, ternary=True, set=TINY, device="cpu")
    return out


@pytest.fixture(scope="session")
def packed_model(ternary_model, tmp_path_factory):
    out = tmp_path_factory.mktemp("packed") / "model.pocket"
    pocketlm.export(ternary_model, out)
    return out


def pytest_addoption(parser):
    parser.addoption(
        "--effort", type=int, default=2, help="kills of each command, and a multiple of fuzz cases"
    )


@pytest.fixture
def effort(request):
    return request.config.getoption("effort")
