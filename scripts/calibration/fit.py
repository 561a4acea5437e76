"""Finds the factors with which the core's cost model comes closest to the measured times."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from calibration.measurements import EXPERT_METHODS, METHODS, Machine, Subject
from calibration.shapes import EXPERT_HOST_BOUND, HOST_BOUND
from octavo import _core

Vector = NDArray[np.float64]

# Regularization: moving a factor by e costs as much as one time that is off by this share. So the
# factors that the measurements say little about stay near their starting values.
_PULL_TO_START = 0.05
# Huber's loss: beyond this share an error counts linearly, so an outlier moves the fit little.
_OUTLIER = 0.05
_STEPS = 60
_STEP_LENGTH = 0.3
_DIFFERENCE = 1e-5


@dataclass(frozen=True)
class Factors:
    device: dict[str, float]
    host: dict[str, float]

    def seconds(self, work: _core.StepWork, host_scale: float = 1) -> float:
        host = {term: factor * host_scale for term, factor in self.host.items()}
        return work.seconds(self.device, host)


@dataclass(frozen=True)
class Fit:
    factors: dict[str, Factors]
    """For each method."""
    host_scales: list[float]
    """How many times as long as the factors say each machine's host takes."""


def _host_scales(machines: Sequence[Machine], host_bound: Sequence[Subject]) -> list[float]:
    times = [
        statistics.geometric_mean(
            seconds for block in host_bound for seconds in machine.seconds[block].values()
        )
        for machine in machines
    ]
    return [time / statistics.geometric_mean(times) for time in times]


def _minimize(errors: Callable[[Vector], Vector], count: int) -> Vector:
    """Gauss-Newton from zero, in short steps because the predicted time isn't smooth."""
    point, identity = np.zeros(count), np.eye(count)
    for _ in range(_STEPS):
        here = errors(point)
        slopes = np.stack([errors(point + _DIFFERENCE * axis) - here for axis in identity], axis=1)
        weights = np.sqrt(_OUTLIER / np.maximum(np.abs(here), _OUTLIER))
        matrix = np.vstack([slopes / _DIFFERENCE * weights[:, None], _PULL_TO_START * identity])
        target = np.concatenate([here * weights, _PULL_TO_START * point])
        point = point - _STEP_LENGTH * np.linalg.lstsq(matrix, target, rcond=None)[0]
    return point


def _fit_method(
    method: str, machines: Sequence[Machine], host_scales: Sequence[float], start: Factors
) -> Factors:
    samples = [
        (block.work(method), host_scale, seconds[method])
        for machine, host_scale in zip(machines, host_scales, strict=True)
        for block, seconds in machine.seconds.items()
    ]

    def factors_at(logarithms: Vector) -> Factors:
        values = map(math.exp, logarithms)
        device = {term: factor * next(values) for term, factor in start.device.items()}
        return Factors(device, {term: factor * next(values) for term, factor in start.host.items()})

    def errors(logarithms: Vector) -> Vector:
        factors = factors_at(logarithms)
        return np.log([factors.seconds(work, scale) / seconds for work, scale, seconds in samples])

    return factors_at(_minimize(errors, len(start.device) + len(start.host)))


def fit(machines: Sequence[Machine]) -> Fit:
    """Fits one set of device factors for all cards, and host factors up to a scale a host."""
    scales = _host_scales(machines, HOST_BOUND)
    terms = HOST_BOUND[0].work(METHODS[0])
    nominal = Factors(dict.fromkeys(terms.device, 1), dict.fromkeys(terms.host, 1))
    return Fit({each: _fit_method(each, machines, scales, nominal) for each in METHODS}, scales)


def fit_experts(machines: Sequence[Machine], dense: Fit) -> Fit:
    """Fits the experts' factors, starting from the dense ones, which stay if there is no data."""
    starts = {method: dense.factors[method] for method in EXPERT_METHODS}
    if not machines:
        return Fit(starts, [])
    scales = _host_scales(machines, EXPERT_HOST_BOUND)
    return Fit({each: _fit_method(each, machines, scales, starts[each]) for each in starts}, scales)


def slow_host(fitted: Fit, slow_layer_seconds: float) -> float:
    """The scale of the slowest host: one of those measured, or the slowest that is known."""
    layer_seconds = fitted.factors["rowwise"].seconds(HOST_BOUND[0].work("rowwise"))
    return max(*fitted.host_scales, slow_layer_seconds / layer_seconds)
