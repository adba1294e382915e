"""Makes a kit, on a Debian or Ubuntu machine with a network."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from importlib.metadata import PathDistribution
from pathlib import Path

from kit.contents import LIBRARIES, MANIFEST, WHEELS, Contents, KitError

MOST_BYTES = 45 << 20


def pack(folder: Path, python: str) -> int:
    """Gives the size. An older kit in `folder` is replaced only once the new one is whole."""
    if folder.exists() and any(folder.iterdir()) and not (folder / MANIFEST).exists():
        raise KitError(f"{folder} holds other files; name an empty or new folder")
    if not shutil.which("apt-get"):
        raise KitError("packing needs apt-get; do it on Debian or Ubuntu")
    contents = Contents.wanted()
    with tempfile.TemporaryDirectory() as scratch:
        kit = Path(scratch, "kit")
        kit.mkdir()
        _pack_libraries(contents.debian, Path(scratch), kit / LIBRARIES)
        _pack_wheels(contents, python, kit / WHEELS)
        contents.write(kit, python)
        size = sum(path.stat().st_size for path in kit.rglob("*") if path.is_file())
        if size >= MOST_BYTES:
            raise KitError(
                f"the kit would take {size >> 20} MiB, and must stay under {MOST_BYTES >> 20}; "
                'mark a package "large" in launch/dependencies.txt'
            )
        shutil.rmtree(folder / WHEELS, ignore_errors=True)
        shutil.copytree(kit, folder, dirs_exist_ok=True)
    return size


def shared_libraries_among(needs: str) -> list[str]:
    """A -dev package's shared library is in one that it needs at exactly its own version."""
    return re.findall(r"([\w.+-]+) \(= ", needs)


def _output(*command: str | Path, cwd: Path | None = None, remedy: str = "") -> str:
    ended = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    if ended.returncode != 0:
        raise KitError(f"{Path(command[0]).name} failed{remedy}\n{ended.stderr.strip()}")
    return ended.stdout


def _pack_libraries(packages: list[str], scratch: Path, archive: Path) -> None:
    def download(names: list[str]) -> None:
        _output("apt-get", "download", *names, cwd=scratch, remedy="; try apt-get update")

    download(packages)
    needs = "".join(_output("dpkg-deb", "-f", deb, "Depends") for deb in scratch.glob("*.deb"))
    download([*packages, *shared_libraries_among(needs)])
    root = scratch / "root"
    for deb in scratch.glob("*.deb"):
        _output("dpkg-deb", "-x", deb, root)
    if (root / "lib").exists():
        shutil.copytree(root / "lib", root / "usr" / "lib", symlinks=True, dirs_exist_ok=True)
    for link in (root / "usr" / "lib").rglob("*"):
        if link.is_symlink():
            _point_inside(link, root / "usr")
    unwanted = ["--exclude=./share/doc", "--exclude=./share/man", "--exclude=./src"]
    _output("tar", "-czf", archive, *unwanted, "-C", root / "usr", ".")


def _point_inside(link: Path, prefix: Path) -> None:
    """An absolute link would lead to the other machine's own copy, or to nothing."""
    target = link.readlink()
    if target.is_absolute():
        link.unlink()
        inside = prefix / str(target).removeprefix("/usr").lstrip("/")
        link.symlink_to(os.path.relpath(inside, link.parent))
    if not link.exists():
        raise KitError(f"no package holds {target}; add its own to launch/dependencies.txt")


def _pack_wheels(contents: Contents, python: str, folder: Path) -> None:
    def download(*arguments: str) -> None:
        options = ["--only-binary=:all:", "--python-version", python, "--dest", str(folder)]
        _output(sys.executable, "-m", "pip", "download", *options, *arguments)

    # Pip cannot be told to leave out torch, so the peers' other needs are read from their wheels.
    download("--no-deps", *contents.peers)
    needs = [need for wheel in folder.iterdir() for need in _needs_of(wheel)]
    there = {"torch", *map(_name, contents.left_out)}
    download(*contents.wheels, *(need for need in needs if _name(need) not in there))


def _needs_of(wheel: Path) -> list[str]:
    [record] = (each for each in zipfile.Path(wheel).iterdir() if each.name.endswith(".dist-info"))
    return [need for need in PathDistribution(record).requires or [] if "extra ==" not in need]


def _name(requirement: str) -> str:
    return re.split(r"[^\w.-]", requirement)[0].lower()
