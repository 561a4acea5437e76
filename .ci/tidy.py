"""Runs clang-tidy on the project's C++ and CUDA, with the flags that the build uses.

Usage: tidy.py BUILD_FOLDER [SOURCE ...]

A header is checked with the sources that include it.
"""

import json
import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def read_commands(build: Path) -> dict[Path, list[str]]:
    entries = json.loads((build / "compile_commands.json").read_text())
    return {Path(entry["file"]).resolve(): shlex.split(entry["command"]) for entry in entries}


def clang_flags(source: Path, command: list[str]) -> list[str]:
    """Keeps the flags that decide what the code means. Clang knows few of nvcc's others."""
    flags = ["-Wall", "-Wextra"]
    words = iter(command[1:])
    for word in words:
        if word == "-isystem":
            flags += [word, next(words)]
        elif word.startswith(("-D", "-I", "-std=", "-fopenmp")):
            flags.append(word)
    if source.suffix == ".cu":
        toolkit = Path(command[0]).resolve().parents[1]
        # The device's pass parses the host's functions too, and sees what __CUDA_ARCH__ guards.
        flags += ["-xcuda", "--cuda-device-only", "--cuda-gpu-arch=sm_90a", "-nocudalib"]
        flags += [f"--cuda-path={toolkit}", "-Wno-unknown-cuda-version"]
    return flags


def is_clean(source: Path, command: list[str]) -> bool:
    result = subprocess.run(
        ["clang-tidy", "--quiet", source, "--", *clang_flags(source, command)],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    if result.returncode != 0:
        print(f"clang-tidy fails on {source.relative_to(ROOT)}:\n{result.stdout}", flush=True)
    return result.returncode == 0


def all_sources(with_cuda: bool) -> list[Path]:
    patterns = ("tests/**/*.cpp", "src/**/*.cpp", "src/**/*.cu")
    sources = [source for pattern in patterns for source in sorted(ROOT.glob(pattern))]
    if with_cuda:
        return sources
    print("clang-tidy skips src/cuda, because the build has no CUDA toolkit.")
    return [source for source in sources if not source.is_relative_to(ROOT / "src/cuda")]


def main(build: str, *names: str) -> None:
    commands = read_commands(Path(build))
    with_cuda = any(source.suffix == ".cu" for source in commands)
    sources = [Path(name).resolve() for name in names] or all_sources(with_cuda)
    if unknown := [str(source) for source in sources if source not in commands]:
        sys.exit(f"{build} has no command for {', '.join(unknown)}; configure it again.")
    with ThreadPoolExecutor(int(os.environ.get("JOBS") or len(os.sched_getaffinity(0)))) as pool:
        verdicts = list(pool.map(lambda source: is_clean(source, commands[source]), sources))
    print(f"clang-tidy: {sum(verdicts)} of {len(verdicts)} sources are clean.")
    sys.exit(0 if all(verdicts) else 1)


if __name__ == "__main__":
    main(*sys.argv[1:])
