"""One mixer stepped in the runtime on given inputs, to time it and to check it."""

import numpy as np

from ..config.mixers import imported, mixer_entry
from ..formats.stored import StoredModel
from ..kernels.cpu import tokens
from .builder import CHUNK, Builder
from .program import ROWS


class MixerStepper:
    def __init__(self, stored: StoredModel) -> None:
        """Takes the model's first mixer."""
        config, builder = stored.config, Builder(stored, 1)
        mixer, self._builder = config.layer_mixers[0], builder
        self._inputs, self._outputs = (builder.allocate(config.context, config.width) for _ in range(2))
        x, order = builder.allocate(CHUNK, config.width), np.arange(config.context, dtype=np.int64)
        sources = (order, builder.position, self._inputs, np.ones(config.context, np.float32), None)
        builder.program.add(tokens.embed, *sources, x, builder.places, ROWS, config.width)
        y = imported(mixer_entry(mixer).step)(builder, "blocks.0.mixer", config.settings_of(mixer), x)
        builder.program.add(tokens.record_row, builder.position, y, self._outputs, config.width)

    def step_through(self, inputs: np.ndarray, fresh: bool = True) -> np.ndarray:
        """Outputs for [time, width], one token at a time. Unless `fresh`, a recurrent state carries on."""
        self._inputs[: len(inputs)] = inputs  # fails if they pass the context
        if fresh:
            self._builder.reset()
        self._builder.position[0] = 0
        self._builder.program.run(1, 1, len(inputs))
        return self._outputs[: len(inputs)].copy()
