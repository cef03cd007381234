"""Runs blocks of updates in the background, compiled, while the caller steps environments."""

import math
import os
from functools import partial
from typing import Any

import jax
import numpy as np
import platformdirs

from dropac.data.replay import Replay
from dropac.errors import InputError
from dropac.learner.parts import Learner
from dropac.learner.state import LearnerState, Scales
from dropac.learner.update import Draw, update_block
from dropac.maths.streams import Purpose, stream

BLOCK_UPDATES = 32
"""Long enough to hide the cost of a call, and short enough that the acting copy of the actor stays fresh."""


def use_compilation_cache() -> None:
    """Whoever can write to the cache can run code, so it lives in the user's private folder or nowhere."""
    if jax.config.jax_compilation_cache_dir is not None:  # type: ignore[attr-defined]
        return
    folder = platformdirs.user_cache_path("dropac") / "compiled"
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.chmod(0o700)
    except OSError:
        return
    if not hasattr(os, "getuid") or folder.stat().st_uid == os.getuid():
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)


def find_device(name: str) -> Any:
    # A run needs little of a GPU's memory, and several may share it.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    try:
        return jax.local_devices(backend=None if name == "auto" else name)[0]
    except RuntimeError as error:
        raise InputError(
            f"JAX finds no {name} device. Use --device cpu, or in dropac's source folder run: pip install '.[cuda]'"
        ) from error


class Engine:
    def __init__(self, learner: Learner) -> None:
        self.learner = learner
        self.device = find_device(learner.config.device)
        self.cycles = math.ceil(BLOCK_UPDATES / learner.config.policy_delay)
        self.block_updates = self.cycles * learner.config.policy_delay
        self._state: Any = None
        self._settled: LearnerState | None = None
        self._metrics: dict[str, Any] | None = None
        self._compiled: Any = None
        self.set_state(learner.initial_state())

    def set_state(self, state: LearnerState) -> None:
        # JAX on the CPU may share memory with its inputs, and the update overwrites its state.
        self._state, self._settled = jax.device_put(jax.tree.map(np.array, state), self.device), state

    def state(self) -> LearnerState:
        """A NumPy copy of the state once the running block is done."""
        if self._settled is None:
            self._settled = jax.tree.map(np.array, self._state)
        return self._settled

    def updates(self) -> int:
        """The critics' updates, in this run and in any that it was loaded from."""
        return int(self._state.critics.adam.count)

    def acting_networks(self) -> Any:
        """NumPy copies of just the actor and the reward model, once the running block is done."""
        state = self._state
        actor = state.actor._replace(adam=state.actor.adam._replace(mu=None, nu=None))
        needed = (actor, state.log_alpha, state.reward_model and state.reward_model.average)
        actor, log_alpha, reward_model = jax.tree.map(np.array, needed)
        return self.learner.rule.acting_actor(state._replace(actor=actor, log_alpha=log_alpha)), reward_model

    def compile(self, scales: Scales) -> None:
        if self._compiled is None:
            use_compilation_cache()
            layout = self.learner.layout
            draws = self.draw(Replay.holding(layout, np.zeros((1, layout.width), np.float32)), 0)
            update = jax.jit(partial(update_block, self.learner), donate_argnums=0)
            options: Any = {"xla_cpu_prefer_vector_width": 512} if self.device.platform == "cpu" else None
            self._compiled = update.lower(self._state, scales, draws).compile(options)

    def draw(self, replay: Replay, block: int) -> Draw:
        """The inputs of a block, which depend on the seed, the block's number and the buffer alone."""
        config, updates = self.learner.config, self.block_updates
        rng, model_rng = (stream(config.seed, p, block) for p in (Purpose.SAMPLING, Purpose.MODEL_SAMPLING))
        shape = (self.cycles, config.policy_delay, config.batch_size, -1)
        rows = replay.sample(rng, updates, config.window, config.batch_size // config.window).reshape(shape)
        noise = rng.standard_normal((*shape[:2], 2, config.batch_size, self.learner.layout.actions), np.float32)
        if self.learner.target.models == "none" or config.model_batch == "shared":
            return Draw(rows, noise, None)
        return Draw(rows, noise, replay.sample(model_rng, updates, 1, config.batch_size).reshape(shape))

    def start(self, scales: Scales, draws: Draw) -> None:
        self._state, self._metrics = self._compiled(self._state, scales, draws)
        self._settled = None

    def finish(self) -> dict[str, float] | None:
        """Waits for the running block and gives its mean metrics, or None if no block was running."""
        metrics, self._metrics = self._metrics, None
        return metrics and {name: float(value) for name, value in metrics.items()}

    def reject(self, metrics: dict[str, float]) -> None:
        """Makes `finish` give these metrics again."""
        self._metrics = metrics
