"""What a network costs a GPU: the builder's activation memory, and the work that a simulation of it counts."""

import logging.handlers
import re
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any
from unittest import mock

import numpy as np

import trtpool
from trtpool.simulation.rules import RULES
from trtpool.tensors import DTYPES, Array


@dataclass
class Work:
    flops: int = 0
    gathered_bytes: int = 0


def measure_build(network: trtpool.Network) -> tuple[float, int]:
    """Return the seconds that the builder takes, and the bytes that it logs as "Total Activation Memory"."""
    logger, handler = logging.getLogger("trtpool.tensorrt"), logging.handlers.BufferingHandler(sys.maxsize)
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG)
    try:
        start = time.perf_counter()
        network.plan()
        seconds = time.perf_counter() - start
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
    log = "\n".join(record.getMessage() for record in handler.buffer)
    return seconds, max(map(int, re.findall(r"Total Activation Memory: (\d+)", log)))


def count_work(network: trtpool.Network, feeds: Mapping[str, Array]) -> tuple[dict[str, Array], Work]:
    """Return the simulation's outputs, and its work in every loop iteration.

    An operation is one arithmetic, comparison or select on one element, of any dtype. Casts and copies are free.
    """
    work = Work()

    def add_counter(layer_type: str, evaluate: Callable[..., Any]) -> Callable[..., Any]:
        def evaluate_and_count(layer: Any, *inputs: Array) -> Any:
            result = evaluate(layer, *inputs)
            if layer_type == "GATHER":
                work.gathered_bytes += np.size(result) * DTYPES[layer.get_output(0).dtype.name].itemsize
            elif layer_type == "MATRIX_MULTIPLY":
                work.flops += 2 * np.size(result) * inputs[0].shape[-1]
            elif layer_type in ("REDUCE", "CUMULATIVE", "POOLING"):
                work.flops += inputs[0].size
            elif layer_type in ("ELEMENTWISE", "UNARY", "ACTIVATION", "SELECT"):
                work.flops += np.size(result)
            return result

        return evaluate_and_count

    rules = {name: replace(rule, evaluate=add_counter(name, rule.evaluate)) for name, rule in RULES.items()}
    with mock.patch.dict(RULES, rules):
        return network.simulate(feeds), work
