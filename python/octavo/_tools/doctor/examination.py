"""Everything that the doctor finds, for people and for programs."""

import platform
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

import torch

import octavo
from octavo import _core
from octavo._tools.doctor.driver import HOPPER, Driver, find_driver
from octavo._tools.doctor.problems import (
    Problem,
    dotted,
    hardware_problems,
    product_problem,
    software_problems,
)
from octavo._tools.doctor.product import ProductCheck, check_product

_FOLDER = str(Path(octavo.__file__).parent)


def versions() -> dict[str, str | None]:
    return {
        "octavo": octavo.__version__,
        "python": platform.python_version(),
        "torch": torch.__version__,
        "cuda": torch.version.cuda,
    }


@dataclass(frozen=True)
class Examination:
    driver: Driver | None
    products: list[ProductCheck]
    problems: list[Problem]

    def facts(self) -> Iterator[tuple[str, str]]:
        yield "Octavo", f"{octavo.__version__}, in {_FOLDER}"
        yield "build", "with the Hopper kernels" if _core.built_with_cuda() else "CPU-only"
        yield "Python", f"{platform.python_version()}, on {platform.platform()}"
        cuda = f"for CUDA {torch.version.cuda}" if torch.version.cuda else "without CUDA"
        yield "PyTorch", f"{torch.__version__}, {cuda}"
        yield from _driver_facts(self.driver)
        for check in self.products:
            outcome = "failed" if check.error is None else f"off by {check.error:.1e} from float64"
            yield "product", f"on {check.device}, {outcome}"

    def as_json(self) -> dict[str, object]:
        return {
            "versions": versions(),
            "platform": platform.platform(),
            "folder": _FOLDER,
            "built_with_cuda": _core.built_with_cuda(),
            **asdict(self),
        }


def _driver_facts(driver: Driver | None) -> Iterator[tuple[str, str]]:
    if driver is None:
        yield "driver", "none"
    else:
        cuda = f", up to CUDA {dotted(driver.cuda)}" if driver.cuda else ""
        yield "driver", (driver.release or "of unknown release") + cuda
    if driver is None or not driver.gpus:
        yield "GPU", "none"
        return
    for index, gpu in enumerate(driver.gpus):
        kind = "" if gpu.capability == HOPPER else ", not Hopper"
        yield f"cuda:{index}", f"{gpu.name}, compute capability {dotted(gpu.capability)}{kind}"


def examine() -> Examination:
    driver = find_driver()
    problems = [*software_problems(), *hardware_problems(driver)]
    devices = ["cpu"]
    # A product that must fail would only repeat a problem in worse words.
    if driver is not None and not problems:
        devices += [f"cuda:{i}" for i, gpu in enumerate(driver.gpus) if gpu.capability == HOPPER]
    products = [check_product(device) for device in devices]
    problems += [product_problem(check) for check in products if not check.passed]
    return Examination(driver, products, problems)
