"""Makes the peers' virtualenvs on demand, in the cache."""

import hashlib
import subprocess
import sys
import venv
from pathlib import Path

from tests.support.servers import cached

_REQUIREMENTS = Path(__file__).with_name("requirements")


def programs(name: str) -> Path:
    """The bin directory of the virtualenv that has requirements/NAME.txt."""
    pins = _REQUIREMENTS / f"{name}.txt"

    def install(target: Path) -> None:
        print(f"installing {name}", file=sys.stderr)
        venv.create(target, symlinks=True, with_pip=True)
        pip = [target / "bin/python", "-m", "pip", "--disable-pip-version-check"]
        subprocess.run([*pip, "install", "--quiet", "--requirement", pins], check=True)

    digest = hashlib.sha256(pins.read_bytes() + sys.version.encode()).hexdigest()[:8]
    return cached(f"bench-{name}-{digest}", install) / "bin"


def versions(name: str) -> dict[str, str]:
    lines = (_REQUIREMENTS / f"{name}.txt").read_text().splitlines()
    return dict(line.split("==") for line in lines if not line.startswith("#"))
