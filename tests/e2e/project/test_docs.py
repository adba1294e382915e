"""The README and docs/: links lead somewhere, the options are current, and the commands run."""

import contextlib
import fnmatch
import functools
import os
import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest

from support.command import BUILD, execute, run
from support.inference import download
from support.programs import EXAMPLES, ROOT
from support.s3_server import s3_server
from support.slurm import running_slurm
from support.web_server import require_s3_server

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r"(?ms)^```(\w*)\n(.*?)^```$")
BUCKET = "YOUR_BUCKET"

# Shell patterns for the commands that are left out here, and why.
NOT_RUN = {
    "launch/quickstart.sh*": "CI runs it",
    "tests/run.sh*": "it runs this test",
    "launch/setup.sh*": "those two run it",
    "conda env create *": "it changes the user's conda",
    "module load *": "it needs a site's modules",
    "cmake -S . -B build *": "it would change the build under test",
    "cmake --build build *": "it would change the build under test",
    "cmake *demo/*": "test_packaging.py installs the library, and builds the examples with it",
    "pip wheel *": "test_wheel.py builds the wheel",
    "pip install *": "it would change the tests' own environment",
    "auditwheel *": "test_wheel.py runs it",
    "vllm serve *": "it needs a GPU; test_vllm_engine.py runs the engine on a CPU",
    "python -m sglang.*": "it needs a GPU; test_sglang_engine.py loads the models on a CPU",
    "python docs/list_*": "it rewrites a page; other tests compare that with what it would write",
    "tests/fuzz/run.sh*": "test_fuzzers.py runs it",
    "bench/gpu.sh*": "it needs a GPU; test_gpu_rehearsal.py runs it on the stand-in",
    "*python* bench/*": "a benchmark takes minutes of a quiet machine",
}


def blocks(page):
    return FENCE.findall(page.read_text())


def prose(page):
    return FENCE.sub("", page.read_text())


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def commands(page):
    """The lines of `sh` blocks, those after a prompt in any other, and whole Python programs."""
    for language, text in blocks(page):
        lines = text.replace("\\\n", "").splitlines()
        if language == "sh":
            yield from filter(None, lines)
        elif language == "python" and text.startswith("import "):
            yield f"python -c {shlex.quote(text)}"
        else:
            yield from (line[2:] for line in lines if line.startswith("$ "))


def is_run(command):
    return not any(fnmatch.fnmatch(command, pattern) for pattern in NOT_RUN)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page)):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"[{page.name}](docs/" not in readme] == []


def test_the_sources_name_only_pages_that_exist():
    folders = [".ci", "bench", "cmake", "examples", "include", "launch", "python", "src", "tests"]
    files = [path for folder in folders for path in (ROOT / folder).rglob("*") if path.is_file()]
    missing = [
        (path.name, name)
        for path in files
        if path.suffix != ".pyc"
        for name in re.findall(rb"\bdocs/[\w-]+\.md", path.read_bytes())
        if not (ROOT / name.decode()).exists()
    ]
    assert missing == []


def test_the_list_of_options_is_current():
    page = (ROOT / "docs" / "options.md").read_text()
    script = runpy.run_path(str(ROOT / "docs" / "list_options.py"))
    assert page == script["page_with_tables"](BUILD / "tpload"), "run docs/list_options.py"
    listed = set(re.findall(r"(?m)^\| `(--[\w-]+)", page))
    for name in script["subcommands"](BUILD / "tpload"):
        shown = re.findall(r"(?m)^ {1,19}(--[\w-]+)", run(name, "--help").succeeded().stdout)
        assert "--config" in shown
        assert set(shown) <= listed


def test_the_cpp_program_is_the_example():
    page = ROOT / "docs" / "libraries.md"
    assert ("cpp", (EXAMPLES / "load.cpp").read_text()) in blocks(page)


def test_every_exception_is_still_needed():
    written = [command for page in PAGES for command in commands(page)]
    assert [pattern for pattern in NOT_RUN if not fnmatch.filter(written, pattern)] == []


def new_checkout(folder):
    """As the README's first two commands leave one."""
    folder.mkdir(exist_ok=True)
    for name in ["configs", "examples", "launch"]:
        (folder / name).symlink_to(ROOT / name)
    (folder / "build").symlink_to(BUILD)
    (folder / ".venv").symlink_to(sys.prefix)
    return folder


def assert_succeeds(launch, lines):
    outcome = launch("bash", "-exo", "pipefail", "-c", "\n".join(lines))
    print(outcome.stdout)
    assert outcome.status == 0, outcome.stderr[-3000:]


def shell_in(folder, variables):
    return lambda *command: execute(command, os.environ | variables, 900, cwd=folder)


def preamble():
    """The README's lines from which every example starts."""
    activation, fetching = list(filter(is_run, commands(PAGES[0])))[:2]
    return activation, fetching


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    if not Path(sys.prefix, "bin", "activate").exists():
        pytest.skip("the docs assume a virtual environment")
    download(re.search(r"hf download (\S+)", preamble()[1])[1])  # It skips without a network.
    checkout = new_checkout(tmp_path_factory.mktemp("checkout"))
    assert_succeeds(shell_in(checkout, {}), preamble())
    [folder] = (checkout / "demo").iterdir()
    return folder


@pytest.mark.long
@pytest.mark.parametrize(
    "page", [page for page in PAGES if any(map(is_run, commands(page)))], ids=lambda page: page.name
)
def test_the_commands_run_as_written(page, model, tmp_path, monkeypatch):
    lines = [line for line in commands(page) if is_run(line) and line not in preamble()]
    checkout = new_checkout(tmp_path / "checkout")
    (checkout / "demo").mkdir()
    (checkout / "demo" / model.name).symlink_to(model)
    variables = {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}

    with contextlib.ExitStack() as servers:
        if any(BUCKET in line for line in lines):
            require_s3_server()
            s3 = servers.enter_context(s3_server(tmp_path))
            s3.upload(model, model.name)
            # None of the developer's own settings may lead elsewhere.
            for name in fnmatch.filter(os.environ, "AWS_*"):
                monkeypatch.delenv(name)
            variables |= s3.variables() | {"AWS_CONFIG_FILE": os.devnull}
            lines = [line.replace(BUCKET, "models") for line in lines]
        launch = shell_in(checkout, variables)
        if any(line.startswith(("sbatch ", "srun ")) for line in lines):
            slurm = servers.enter_context(running_slurm())
            variables |= {"SBATCH_WAIT": "1"}
            launch = functools.partial(slurm.run, environment=variables, cwd=checkout)
        assert_succeeds(launch, [preamble()[0], *lines])
