"""Versioned safetensors files that hold a tree of plain data. Reading one builds data and nothing else."""

import itertools
import json
import os
import shutil
import zipfile
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from dropac.errors import DropacError, InputError
from dropac.inference.migrations import upgrade

FORMAT_VERSION = 4
_BIT_GENERATORS = {name: getattr(np.random, name) for name in ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")}


def write_atomically(path: Path, write: Callable[[Path], object]) -> None:
    """Calls `write` on a draft, then renames it. `path` keeps its old contents unless the new ones are whole."""
    # A folder, because a killed writer may leave temporary files of its own beside the draft.
    drafts = path.with_name(f".{path.name}.partial")
    draft = drafts / "draft"
    try:
        shutil.rmtree(drafts, ignore_errors=True)
        drafts.mkdir(parents=True)
        draft.touch()
        usual_mode = draft.stat().st_mode
        write(draft)
        draft.chmod(usual_mode)
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        draft.replace(path)
    except (OSError, SafetensorError) as error:
        raise DropacError(
            f"Could not write {path}: {error}. Any earlier version of it is whole. "
            "Check the folder's free space and permissions."
        ) from error
    finally:
        shutil.rmtree(drafts, ignore_errors=True)


def require_new_file(path: Path) -> None:
    if os.path.lexists(path):
        raise InputError(f"{path} already exists, and dropac never replaces a file. Remove it, or choose another name.")


def unused_path(path: Path) -> Path:
    """Returns `path` if nothing has that name, and else the first free one of NAME-2, NAME-3 and so on."""
    stem, suffix = (path.name, "") if path.is_dir() else (path.stem, path.suffix)
    numbered = (path.with_name(f"{stem}-{number}{suffix}") for number in itertools.count(2))
    return next(each for each in itertools.chain([path], numbered) if not os.path.lexists(each))


def tree_checksum(tree: Any, name: str) -> int:
    """Returns a checksum. Raises `InputError`, naming the part, for a tree that no archive can hold."""
    arrays: dict[str, np.ndarray] = {}
    return _checksum(json.dumps(_encode(tree, name, arrays)), arrays)


def write_archive(path: Path, kind: str, tree: dict[str, Any]) -> None:
    arrays: dict[str, np.ndarray] = {}
    contents = json.dumps(_encode(tree, kind, arrays))
    header = {"kind": kind, "format_version": FORMAT_VERSION, "checksum": _checksum(contents, arrays)}
    # One entry, because safetensors writes several in an order that differs from run to run.
    metadata = {"dropac": json.dumps(header | {"contents": contents})}
    write_atomically(path, lambda partial: save_file(arrays, partial, metadata))


@contextmanager
def read_archive(path: Path, kind: str) -> Iterator[dict[str, Any]]:
    """Yields the tree, in today's format. A part that the caller finds missing or misshapen is reported as damage."""
    try:
        with safe_open(path, "numpy") as file:
            header = json.loads((file.metadata() or {})["dropac"])
            require_known_version(path, header["format_version"])
            if header["kind"] != kind:
                raise InputError(f"{path} is a dropac {header['kind']}, not a {kind}.")
            arrays = {name: file.get_tensor(name) for name in file.offset_keys()}
        if _checksum(header["contents"], arrays) != header["checksum"]:
            raise ValueError("its checksum does not match")
        tree = _decode(json.loads(header["contents"]), arrays)
        upgrade(kind, header["format_version"], tree)
        yield tree
    except DropacError:
        raise
    except (SafetensorError, LookupError, TypeError, ValueError) as error:
        _refuse_stable_baselines_file(path)
        raise InputError(
            f"{path} is damaged, or is not a dropac {kind} ({type(error).__name__}: {error}). Use another copy of it."
        ) from error


def _refuse_stable_baselines_file(path: Path) -> None:
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        if {"data", "policy.pth"} <= set(archive.namelist()):
            raise InputError(
                f"{path} is a Stable-Baselines3 model. It holds pickled code, so dropac does not open it. Load it "
                "with Stable-Baselines3, then give the model to dropac.ope.evaluate, or its predict to an agent as "
                "warmup_policy=lambda obs: model.predict(obs)[0]."
            )


def require_known_version(path: Path, version: int) -> None:
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path} is from a newer release of dropac: it has format version {version}, "
            f"and this release reads up to {FORMAT_VERSION}. Upgrade dropac."
        )


def _checksum(contents: str, arrays: dict[str, np.ndarray]) -> int:
    checksum = zlib.crc32(contents.encode())
    for name in sorted(arrays):
        checksum = zlib.crc32(f"{arrays[name].dtype}{arrays[name].shape}".encode(), checksum)
        checksum = zlib.crc32(arrays[name].reshape(-1).data, checksum)
    return checksum


def _encode(node: Any, name: str, arrays: dict[str, np.ndarray]) -> Any:
    """Returns JSON in which every container is tagged, because exact resume needs each type back as it was."""
    if isinstance(node, np.ndarray | np.generic) and node.dtype.kind in "biuf":
        while name in arrays:
            name += "_"
        # safetensors silently scrambles arrays that are not C-contiguous.
        arrays[name] = np.asarray(node, order="C")
        return ["array" if isinstance(node, np.ndarray) else "scalar", name]
    if isinstance(node, np.random.Generator):
        return ["generator", _encode(node.bit_generator.state, name, arrays)]
    if isinstance(node, dict):
        return ["dict", [[_encode(x, f"{name}.{key}", arrays) for x in (key, node[key])] for key in node]]
    if isinstance(node, list | tuple | deque):
        items = [_encode(item, f"{name}.{index}", arrays) for index, item in enumerate(node)]
        if isinstance(node, deque):
            return ["deque", items, node.maxlen]
        return ["list" if isinstance(node, list) else "tuple", items]
    if node is None or isinstance(node, bool | int | float | str):
        return node
    raise InputError(f"Cannot save {name}: use numbers, text, arrays of numbers, lists and dicts, not {type(node)}.")


def _decode(node: Any, arrays: dict[str, np.ndarray]) -> Any:
    match node:
        case ["array", name]:
            return arrays[name]
        case ["scalar", name]:
            return arrays[name][()]
        case ["generator", state]:
            state = _decode(state, arrays)
            bits = _BIT_GENERATORS[state["bit_generator"]]()
            bits.state = state
            return np.random.Generator(bits)
        case ["dict", items]:
            return {_decode(key, arrays): _decode(value, arrays) for key, value in items}
        case ["list", items]:
            return [_decode(item, arrays) for item in items]
        case ["tuple", items]:
            return tuple(_decode(item, arrays) for item in items)
        case ["deque", items, limit]:
            return deque((_decode(item, arrays) for item in items), limit)
    return node
