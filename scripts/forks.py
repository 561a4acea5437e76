"""Runs one check for each name, each in a fork with limits, and keeps the results in a file."""

import argparse
import gc
import json
import os
import resource
import shutil
import signal
import tempfile
import traceback
from collections.abc import Callable
from pathlib import Path

Result = dict[str, str]
"""An outcome for each thing that was checked: a word, and after a colon the details."""

MAX_CPU_SECONDS = 60
MAX_DATA_BYTES = 6 * 2**30
_RESULT = "result.json"


def described(error: BaseException) -> str:
    place = traceback.extract_tb(error.__traceback__)[-1]
    text = " ".join(str(error).split())[:300]
    return f"{type(error).__name__} at {Path(place.filename).name}:{place.lineno}, {text}"


def word_of(outcome: str) -> str:
    return outcome.partition(":")[0]


def _start(check: Callable[[str, Path], Result], name: str, scratch: Path, log: Path) -> int:
    """The fork leaves its result in `scratch`. Returns its process id."""
    if child := os.fork():
        return child
    try:
        resource.setrlimit(resource.RLIMIT_CPU, (MAX_CPU_SECONDS, MAX_CPU_SECONDS))
        resource.setrlimit(resource.RLIMIT_DATA, (MAX_DATA_BYTES, MAX_DATA_BYTES))
        signal.alarm(30 * MAX_CPU_SECONDS)
        with log.open("a") as file:
            os.dup2(file.fileno(), 1)
            os.dup2(file.fileno(), 2)
        (scratch / _RESULT).write_text(json.dumps(check(name, scratch)))
    except BaseException as error:
        (scratch / _RESULT).write_text(json.dumps({"process": f"wrong: {described(error)}"}))
    finally:
        os._exit(0)


def _finish_one(running: dict[int, tuple[str, Path]], folder: Path) -> None:
    child, status, usage = os.wait4(-1, 0)
    name, scratch = running.pop(child)
    if code := os.waitstatus_to_exitcode(status):
        result = {"process": f"wrong: ended with the status {code}"}
    else:
        result = json.loads((scratch / _RESULT).read_text())
    shutil.rmtree(scratch)
    (folder / f"{name}.json").write_text(json.dumps(result))
    words = "; ".join(f"{key} {word_of(each)}" for key, each in result.items())
    print(f"{name}: {words} ({usage.ru_utime + usage.ru_stime:.1f} s)", flush=True)


def run_all(
    check: Callable[[str, Path], Result], names: list[str], folder: Path, again: bool, jobs: int
) -> dict[str, Result]:
    """`check` gets an empty folder. Unless `again`, a name with nothing wrong isn't run twice."""

    def kept(name: str) -> Result:
        path = folder / f"{name}.json"
        result: Result = json.loads(path.read_text()) if path.exists() else {}
        return result

    folder.mkdir(parents=True, exist_ok=True)
    # Or each fork would copy all the pages that its collector walks.
    gc.freeze()
    running: dict[int, tuple[str, Path]] = {}
    with tempfile.TemporaryDirectory() as root:
        for name in names:
            if again or not (result := kept(name)) or "wrong" in map(word_of, result.values()):
                scratch = Path(tempfile.mkdtemp(dir=root))
                running[_start(check, name, scratch, folder / "output.log")] = name, scratch
            if len(running) == jobs:
                _finish_one(running, folder)
        while running:
            _finish_one(running, folder)
    return {name: kept(name) for name in names}


def argument_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("types", nargs="*", help="model types; all by default")
    parser.add_argument("--again", action="store_true", help="also repeat what was right")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="forks at a time")
    return parser
