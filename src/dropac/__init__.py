"""Doubly robust actor-critic for noisy rewards and off-policy data.

Names are imported when first used, so that `dropac.load` and `dropac --help` never wait for JAX.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from dropac import diagnostics as diagnostics
    from dropac import ope as ope
    from dropac.agents.agent import DDPG as DDPG
    from dropac.agents.agent import SAC as SAC
    from dropac.agents.agent import TD3 as TD3
    from dropac.agents.agent import Agent as Agent
    from dropac.agents.agent import EnergyAC as EnergyAC
    from dropac.agents.agent import resume as resume
    from dropac.data.logs.log import Log as Log
    from dropac.data.logs.read import read_log as read_log
    from dropac.data.logs.write import write_log as write_log
    from dropac.envs import noise as noise
    from dropac.errors import DropacError as DropacError
    from dropac.inference.export import export_onnx as export_onnx
    from dropac.inference.export import onnx_inputs as onnx_inputs
    from dropac.inference.policy import Policy as Policy
    from dropac.inference.policy import load as load
    from dropac.learner import targets as targets
    from dropac.one_step.explanation import explain as explain
    from dropac.runs.collect import collect as collect

__version__ = "0.2.0"

_MODULES = {"diagnostics": "diagnostics", "ope": "ope", "noise": "envs.noise", "targets": "learner.targets"}
_HOMES = {
    "Agent": "agents.agent",
    "DDPG": "agents.agent",
    "SAC": "agents.agent",
    "TD3": "agents.agent",
    "EnergyAC": "agents.agent",
    "read_log": "data.logs.read",
    "write_log": "data.logs.write",
    "Log": "data.logs.log",
    "collect": "runs.collect",
    "explain": "one_step.explanation",
    "resume": "agents.agent",
    "DropacError": "errors",
    "export_onnx": "inference.export",
    "onnx_inputs": "inference.export",
    "Policy": "inference.policy",
    "load": "inference.policy",
}


# Hidden from type checkers, so that they report a name that is not here.
if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in _MODULES:
            return importlib.import_module(f"dropac.{_MODULES[name]}")
        if name in _HOMES:
            return getattr(importlib.import_module(f"dropac.{_HOMES[name]}"), name)
        raise AttributeError(f"module 'dropac' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted([*_HOMES, *_MODULES])
