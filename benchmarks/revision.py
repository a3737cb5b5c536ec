"""Another git revision's benchmarks, run on this environment's libraries, so that only the project's code differs."""

import json
import subprocess
import sysconfig
import tarfile
import tomllib
import venv
from io import BytesIO
from pathlib import Path
from typing import Any

from circuit_plugin.errors import InputError

ROOT = Path(__file__).parents[1]


class Revision:
    def __init__(self, name: str, folder: Path) -> None:
        archive = subprocess.run(["git", "archive", "--end-of-options", name], cwd=ROOT, capture_output=True)
        if archive.returncode:
            raise InputError(f"git cannot export the revision {name!r}: {archive.stderr.decode().strip()}")
        self.source, environment = folder / "source", folder / "environment"
        with tarfile.open(fileobj=BytesIO(archive.stdout)) as files:
            files.extractall(self.source, filter="data")

        venv.create(environment, symlinks=True)
        self.python = environment / "bin" / "python"
        packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(environment)}))
        (packages / "revision.pth").write_text(f"{self.source}\n{sysconfig.get_path('purelib')}\n")
        subprocess.run([self.python, "-m", "compileall", "-q", self.source], check=True)
        for command, entry in tomllib.loads((self.source / "pyproject.toml").read_text())["project"]["scripts"].items():
            module, function = entry.split(":")
            script = self.python.with_name(command)
            script.write_text(f"#!{self.python}\nfrom {module} import {function}\nraise SystemExit({function}())\n")
            script.chmod(0o755)

    def run(self, benchmark: str) -> dict[str, Any]:
        words = [str(self.python), "-m", "benchmarks", benchmark]
        ended = subprocess.run(words, cwd=self.source, stdout=subprocess.PIPE, text=True)
        if ended.returncode:
            raise InputError(f"That revision could not run {benchmark}.")
        return json.loads(ended.stdout.splitlines()[-1])


def numbers(figures: dict[str, Any], prefix: str = "") -> dict[str, float]:
    """A benchmark's numbers, those of nested tables under names joined by a slash."""
    found: dict[str, float] = {}
    for name, value in figures.items():
        if isinstance(value, dict):
            found |= numbers(value, f"{prefix}{name}/")
        elif isinstance(value, int | float):
            found[prefix + name] = value
    return found
