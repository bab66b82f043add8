"""The backbone up to its head, as a program that reads tokens from a tape."""

import numpy as np

from ..config.mixers import imported, mixer_entry
from ..kernels.cpu import activations, tokens
from .builder import CHUNK, Builder
from .program import ROWS


def add_body(builder: Builder, tape: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the buffers of a pass's normalised stream, and of its last row."""
    config = builder.config
    table, scales = builder.matrix("embedding.weight", config.vocab_size, config.width)
    scales = np.full(config.vocab_size, config.embedding_scale, np.float32) * (
        1 if scales is None else scales
    )
    added = (
        None
        if config.added_positions == "none"
        else builder.tensor("positions", config.context, config.width)
    )
    update = stream = builder.allocate(CHUNK, config.width)
    sources = (tape, builder.position, table, scales, added)
    builder.program.add(tokens.embed, *sources, stream, builder.places, ROWS, config.width)
    for index, mixer in enumerate(config.layer_mixers):
        normed = builder.add_norm(f"blocks.{index}.mixer_norm", stream, update)
        add_mixer = imported(mixer_entry(mixer).step)
        update = add_mixer(builder, f"blocks.{index}.mixer", config.settings_of(mixer), normed)
        if config.feed_forward != "none":
            normed = builder.add_norm(f"blocks.{index}.feed_forward_norm", stream, update)
            update = _add_feed_forward(builder, f"blocks.{index}.feed_forward", normed)
    hidden, last = builder.add_norm("norm", stream, update), builder.allocate(1, config.width)
    builder.program.add(tokens.advance, builder.position, hidden, last, ROWS, config.width)
    return hidden, last


def _add_feed_forward(builder: Builder, name: str, x: np.ndarray) -> np.ndarray:
    config = builder.config
    up = builder.project(f"{name}.up", x, config.up_parts, config.bias)
    hidden = builder.shared("hidden", CHUNK, config.hidden_width)
    if config.feed_forward == "gelu":
        builder.program.add(activations.gate, up, None, hidden, ROWS, config.hidden_width, True)
    else:
        builder.program.add(getattr(activations, config.feed_forward), up, hidden, ROWS, config.hidden_width)
    return builder.project(f"{name}.down", hidden, (config.width,), config.bias)
