"""Builds the compiled codec with AddressSanitizer and UBSan, and runs the trials on it."""

import argparse
import importlib.util
import os
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from eventproc.logs.codec import python
from tests import ROOT
from tests.long.fuzz import allocations, leaks, trials

SOURCE = ROOT / "eventproc/logs/codec/compiled.c"
SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-fno-omit-frame-pointer"]
#: The second is what processors without a CRC instruction run.
BUILDS = {"this processor": [], "portable": ["-DPORTABLE"]}


def build(target, flags):
    include = sysconfig.get_paths()["include"]
    options = ["-shared", "-fPIC", "-g", "-O1", "-Wall", "-Wextra", "-Werror", f"-I{include}"]
    subprocess.run(["gcc", *options, *SANITIZERS, *flags, SOURCE, "-o", target], check=True)


def sanitized_environment():
    runtime = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
    # Python's own allocator would hide overruns. And Python frees little at exit, so `leaks` finds those.
    return os.environ | {"LD_PRELOAD": runtime, "PYTHONMALLOC": "malloc", "ASAN_OPTIONS": "detect_leaks=0"}


def fuzz(library, seeds):
    spec = importlib.util.spec_from_file_location("compiled", library)
    compiled = importlib.util.module_from_spec(spec)
    damaged = sum(trials.compare(python, compiled, seed) for seed in seeds)
    print(f"  the codecs agree on {len(seeds):,} seeds, of which they refuse {damaged:,} as damaged")
    soak = seeds[: len(seeds) // 5]
    for name, use in ("more", leaks.use), ("with failing allocations", allocations.check):
        kept_bytes, references = leaks.growth(compiled, soak, use)
        print(f"  after {len(soak):,} {name}, {kept_bytes:,} bytes and {references} references are left over")
        if not leaks.is_noise(kept_bytes, references):
            return 1
    return 0


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.long.fuzz", description=__doc__)
    parser.add_argument("--seeds", type=int, default=50_000, help="for each build (default: 50000)")
    parser.add_argument("--first", type=int, default=0, help="the first of them (default: 0)")
    parser.add_argument("--library", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.library:
        return fuzz(options.library, range(options.first, options.first + options.seeds))
    for number, (name, flags) in enumerate(BUILDS.items()):
        print(f"{name}:", flush=True)
        with tempfile.TemporaryDirectory() as directory:
            build(library := Path(directory, "compiled.so"), flags)
            seeds = [f"--seeds={options.seeds}", f"--first={options.first + number * options.seeds}"]
            command = [sys.executable, "-m", __package__, f"--library={library}", *seeds]
            if code := subprocess.run(command, env=sanitized_environment()).returncode:
                return code
    return 0


if __name__ == "__main__":
    sys.exit(main())
