"""Where the update runs, and how it is compiled there."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import jax
import platformdirs

from dropac.errors import InputError

_COMPILER_OPTIONS: dict[str, dict[str, Any]] = {
    "cpu": {"xla_cpu_prefer_vector_width": 512},
    # The kernels are many and small, so independent ones should run side by side. cuBLAS needs no autotuning, which
    # would be paid for again in each population.
    "gpu": {
        "xla_gpu_command_buffer_scheduling_mode": "CONCURRENT",
        "xla_gpu_enable_triton_gemm": False,
        "xla_gpu_autotune_level": 0,
    },
}
_ONE_KERNEL_AT_A_TIME = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}
"""Kernels then share their buffers, so few can run at once."""
_WORTH_A_CORE = 2**20
"""The multiply-adds below which a product takes less time than handing it to another core."""
_CACHE_BYTES = 2**29


def find_device(name: str) -> Any:
    # A run needs little of a GPU's memory, and several may share it.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    try:
        return jax.local_devices(backend=None if name == "auto" else name)[0]
    except RuntimeError as error:
        raise InputError(
            f"JAX finds no {name} device. Use --device cpu, or in dropac's source folder run: pip install '.[cuda]'"
        ) from error


def compiled(function: Any, device: Any, *arguments: Any, multiply_adds: int = _WORTH_A_CORE) -> Any:
    """Returns `function` compiled for arguments of these shapes. It may overwrite its first argument.

    `multiply_adds` is the size of its largest matrix product.
    """
    use_compilation_cache()
    options = _COMPILER_OPTIONS.get(device.platform, {})
    if device.platform == "cpu" and multiply_adds < _WORTH_A_CORE:
        options = options | _ONE_KERNEL_AT_A_TIME
    # The networks are float32, also where the user has set JAX_ENABLE_X64.
    with jax.default_device(device), jax.enable_x64(False):
        return jax.jit(function, donate_argnums=0).lower(*arguments).compile(options)


def use_compilation_cache() -> None:
    """Keeps compiled programs on disk. Whoever can write there can run code, so it is a private folder or none."""
    if jax.config.jax_compilation_cache_dir is not None:  # type: ignore[attr-defined]
        return
    folder = platformdirs.user_cache_path("dropac") / "compiled"
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.chmod(0o700)
        _trim(folder)
    except OSError:
        return
    if not hasattr(os, "getuid") or folder.stat().st_uid == os.getuid():
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)


def _trim(cache: Path) -> None:
    """Deletes the oldest programs beyond the limit. JAX's own limit fails on entries that were written without it."""
    # Another process may be doing the same.
    with suppress(FileNotFoundError):
        statuses = {file: file.stat() for file in cache.iterdir()}
        total = 0
        for file in sorted(statuses, key=lambda file: statuses[file].st_mtime, reverse=True):
            total += statuses[file].st_size
            if total > _CACHE_BYTES:
                file.unlink()
