"""Peers for the training benchmarks, in plain eager PyTorch. They share no model code with pocketlm."""

import math
import time

import torch
from torch import nn
from torch.nn import functional


class Characters:
    """A character vocabulary from the training text, with one id for everything else."""

    def __init__(self, text):
        self.ids = {character: index for index, character in enumerate(sorted(set(text)))}
        self.size = len(self.ids) + 1

    def encode(self, text):
        return torch.tensor([self.ids.get(character, len(self.ids)) for character in text])


def random_batch(tokens, batch, context):
    rows = tokens[torch.randint(len(tokens) - context, (batch, 1)) + torch.arange(context + 1)]
    return rows[:, :-1], rows[:, 1:]


def loss_of(model, inputs, targets):
    return functional.cross_entropy(model(inputs).flatten(0, 1), targets.flatten())


@torch.no_grad()
def rolling_nats_per_byte(model, vocabulary, documents, context):
    """The protocol of `pocketlm eval`, with a newline before each document. Unseen characters share an id."""
    nats = 0.0
    for document in documents:
        tokens = vocabulary.encode("\n" + document)
        for start in range(0, len(document), context):
            stop = min(start + context, len(document))
            window = tokens[max(0, stop - context) : stop + 1]
            losses = functional.cross_entropy(model(window[None, :-1])[0], window[1:], reduction="none")
            nats += losses[start - stop :].sum().item()
    return nats / sum(len(document.encode()) for document in documents)


class GptBlock(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.norms = nn.ModuleList(nn.LayerNorm(width, bias=False) for _ in range(2))
        self.qkv, self.out = nn.Linear(width, 3 * width, False), nn.Linear(width, width, False)
        self.up, self.down = nn.Linear(width, 4 * width, False), nn.Linear(4 * width, width, False)

    def forward(self, x):
        q, k, v = self.qkv(self.norms[0](x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(
            functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        )
        return x + self.down(functional.gelu(self.up(self.norms[1](x))))


class Gpt(nn.Module):
    def __init__(self, vocabulary, context=64, width=128, layers=4, heads=4):
        super().__init__()
        self.tokens, self.places = nn.Embedding(vocabulary, width), nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(GptBlock(width, heads) for _ in range(layers)))
        self.norm = nn.LayerNorm(width, bias=False)
        for name, weight in self.named_parameters():
            if weight.dim() == 2:
                residual = name.endswith(("out.weight", "down.weight"))
                nn.init.normal_(weight, std=0.02 / math.sqrt(2 * layers if residual else 1))

    def forward(self, tokens):
        x = self.tokens(tokens) + self.places.weight[: tokens.shape[1]]
        return self.norm(self.blocks(x)) @ self.tokens.weight.T


def train_nanogpt(text):
    """nanoGPT's CPU recipe. Returns the model, its vocabulary and context, and T0: the seconds in steps."""
    steps, warmup, peak, floor = 2000, 100, 1e-3, 1e-4
    torch.manual_seed(0)
    vocabulary = Characters(text)
    tokens, model = vocabulary.encode(text), Gpt(vocabulary.size)
    matrices, vectors = ([p for p in model.parameters() if (p.dim() == 2) == flag] for flag in (True, False))
    groups = [{"params": matrices, "weight_decay": 0.1}, {"params": vectors, "weight_decay": 0.0}]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.99))
    started = time.perf_counter()
    for step in range(steps):
        cosine = (1 + math.cos(math.pi * (step - warmup) / (steps - warmup))) / 2
        for group in optimizer.param_groups:
            group["lr"] = peak * (step + 1) / warmup if step < warmup else floor + (peak - floor) * cosine
        loss_of(model, *random_batch(tokens, 12, 64)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return model, vocabulary, 64, time.perf_counter() - started


class HybridBlock(nn.Module):
    """A gated short convolution, or QK-normed rotary attention, and then SwiGLU."""

    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.norms = nn.ModuleList(nn.RMSNorm(width) for _ in range(2))
        self.into, self.out = nn.Linear(width, 3 * width, False), nn.Linear(width, width, False)
        self.up, self.down = nn.Linear(width, 4 * width, False), nn.Linear(2 * width, width, False)
        if heads:
            self.q_norm, self.k_norm = nn.RMSNorm(width // heads), nn.RMSNorm(width // heads)
        else:
            self.taps = nn.Parameter(torch.empty(3, width).uniform_(-1, 1) / math.sqrt(3))

    def attend(self, qkv):
        q, k, v = qkv.unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        time, size = q.shape[2:]
        angles = torch.outer(torch.arange(time), 10_000 ** -(torch.arange(0, size, 2) / size))
        cos, sin = angles.cos(), angles.sin()
        halves = (self.q_norm(q.float()).chunk(2, -1), self.k_norm(k.float()).chunk(2, -1))
        q, k = (torch.cat([x * cos - y * sin, y * cos + x * sin], -1) for x, y in halves)
        return functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)

    def convolve(self, bcx):
        b, c, x = bcx.chunk(3, -1)
        gated = functional.pad(b * x, (0, 0, 2, 0))
        return c * sum(gated[:, tap : tap + x.shape[1]] * self.taps[tap] for tap in range(3))

    def forward(self, x):
        x = x + self.out((self.attend if self.heads else self.convolve)(self.into(self.norms[0](x))))
        gate, up = self.up(self.norms[1](x)).chunk(2, -1)
        return x + self.down(functional.silu(gate) * up)


class Hybrid(nn.Module):
    """The graph of pocketlm's default model."""

    def __init__(self, vocabulary, width=128, mixers=("conv", "conv", "attention"), heads=4):
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, width)
        nn.init.normal_(self.tokens.weight, std=0.02)
        self.blocks = nn.Sequential(
            *(HybridBlock(width, heads if name == "attention" else 0) for name in mixers)
        )
        self.norm = nn.RMSNorm(width)

    def forward(self, tokens):
        return self.norm(self.blocks(self.tokens(tokens))) @ self.tokens.weight.T


class Muon(torch.optim.Optimizer):
    """torch.optim.Muon insists on bfloat16, which most CPUs emulate slowly; this one takes the type."""

    def __init__(self, parameters, lr, dtype):
        super().__init__(parameters, {"lr": lr})
        self.dtype = dtype

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            momentum = (
                self.state[weight].setdefault("momentum", torch.zeros_like(weight)).lerp_(weight.grad, 0.05)
            )
            rows, columns = weight.shape
            x = weight.grad.lerp(momentum, 0.95).to(self.dtype)
            x = (x.T if rows > columns else x) / (x.norm() + 1e-7)
            for _ in range(5):
                gram = x @ x.T
                x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
            rate = self.param_groups[0]["lr"] * max(1, rows / columns) ** 0.5
            weight.sub_(x.T if rows > columns else x, alpha=rate)


def hybrid_stepper(model, tokens, batch, context, dtype=torch.float32, compiled=False):
    """A function that takes one training step at a given learning rate."""
    matrices = [module.weight for module in model.modules() if isinstance(module, nn.Linear)]
    rest = [p for p in model.parameters() if all(p is not matrix for matrix in matrices)]
    optimizers = [Muon(matrices, 0.02, dtype), torch.optim.Adam(rest, betas=(0.9, 0.99), fused=True)]
    loss = torch.compile(loss_of) if compiled else loss_of

    def step(rate):
        with torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.bfloat16):
            value = loss(model, *random_batch(tokens, batch, context))
        value.backward()
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = rate
            optimizer.step()
            optimizer.zero_grad()

    return step


def train_prototype(text, seconds):
    """The three-layer character prototype: width 128, context 256, batch 8, Muon and Adam at 0.02."""
    torch.manual_seed(0)
    vocabulary = Characters(text)
    model = Hybrid(vocabulary.size)
    step = hybrid_stepper(model, vocabulary.encode(text), 8, 256)
    step(0.0)
    started = time.perf_counter()
    while (spent := (time.perf_counter() - started) / seconds) < 1:
        step(0.02 * min(1, (1 - spent) / 0.7))
    return model, vocabulary, 256


def adamw_stepper(model, tokens, batch, context, lowered):
    """A function that takes one training step, in bfloat16 if `lowered`."""
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)

    def step():
        with torch.autocast("cpu", torch.bfloat16, enabled=lowered):
            loss = loss_of(model, *random_batch(tokens, batch, context))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


class H4Block(nn.Module):
    def __init__(self, width, heads, size, hidden):
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2))
        self.qkv = nn.Linear(width, heads * (8 + size), False)
        self.out = nn.Linear(heads * size, width, False)
        self.up, self.down = nn.Linear(width, hidden, False), nn.Linear(hidden, width, False)
        self.nudge = nn.Parameter(torch.eye(4) + 0.01 * torch.randn(heads, 4, 4))
        self.bonus = nn.Parameter(torch.zeros(heads, 16, 1))
        self.log_temperature = nn.Parameter(torch.ones(heads, 1, 1))
        self.roots, self.size = functional.normalize(torch.randn(4, 4), dim=0), size
        self.bits = (torch.arange(16) >> torch.arange(4)[:, None] & 1).float()

    def forward(self, x):
        """The bias rides along as a fifth coordinate, so that PyTorch's fused attention applies."""
        heads = self.qkv(self.norms[0](x)).unflatten(-1, (-1, 8 + self.size)).transpose(1, 2)
        q, k, v = heads.split([4, 4, self.size], -1)
        q, k = functional.normalize(q @ self.nudge, dim=-1), functional.normalize(k, dim=-1)
        logits = 3 * k @ self.roots
        bias = (logits @ self.bits).softmax(-1) @ self.bonus  # the product of four sigmoids, in one step
        q = functional.pad(q * self.log_temperature.exp(), (0, self.size - 4), value=1)
        k = functional.pad(torch.cat([k, bias], -1), (0, self.size - 5))
        with torch.autocast("cpu", enabled=False):  # heads this small are faster in float32
            mixed = functional.scaled_dot_product_attention(
                q.float(), k.float(), v.float(), is_causal=True, scale=1
            )
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(self.norms[1](x))))


class H4(nn.Module):
    """The graph of the preset `h4-float`."""

    def __init__(self, vocabulary, width=128, layers=6, context=128):
        super().__init__()
        self.tokens, self.places = nn.Embedding(vocabulary, width), torch.randn(context, width) / width**0.5
        nn.init.normal_(self.tokens.weight, std=0.02)
        self.blocks = nn.Sequential(*(H4Block(width, 8, 16, 512) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)

    def forward(self, tokens):
        x = self.tokens(tokens) * self.places.shape[1] ** 0.5 + self.places
        return self.norm(self.blocks(x)) @ self.tokens.weight.T
