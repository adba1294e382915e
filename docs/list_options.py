"""Rewrites the tables of options.md from the --help of build/tpload, or of the command given."""

import re
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

PAGE = Path(__file__).with_name("options.md")
COMMAND = PAGE.parents[1] / "build" / "tpload"


def help_text(command: Path, *words: str) -> str:
    """With each entry on one line: some versions of CLI11 wrap them."""
    text = subprocess.check_output([command, *words, "--help"], text=True)
    return re.sub(r" *\n {20,}", " ", text.partition("Examples:")[0])


def subcommands(command: Path) -> dict[str, str]:
    listing = re.split(r"(?im)^subcommands:", help_text(command))[1]
    return dict(re.findall(r"(?m)^ +(\w+) +(.*\S)", listing))


def options(text: str) -> Iterator[tuple[str, str, str]]:
    """Each one's heading, its spelling and its meaning."""
    heading = ""
    for line in text.splitlines():
        if found := re.fullmatch(r"(\w[\w ]*):", line):
            heading = found[1].capitalize()
        elif found := re.fullmatch(r" +(--[\w-]+(?: \S+)?) +(.*\S) *", line):
            yield heading, found[1], found[2]


def table(rows: list[list[str]]) -> str:
    lines = ["| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in rows]
    lines.insert(1, "|---" * len(rows[0]) + "|")
    return "\n".join(lines) + "\n"


def tables(command: Path) -> dict[str, str]:
    purposes = subcommands(command)
    texts = {name: help_text(command, name) for name in purposes}
    usages = [["Command", "Purpose"]]
    for name, purpose in purposes.items():
        [arguments] = re.findall(r"\[OPTIONS\] (.*\S)", texts[name])
        usages.append([f"`tpload {name} {arguments}`", purpose])

    # The command with the most options sets their order.
    takers: dict[str, dict[tuple[str, str], set[str]]] = defaultdict(lambda: defaultdict(set))
    for name in sorted(texts, key=lambda name: -len(list(options(texts[name])))):
        for heading, spelling, meaning in options(texts[name]):
            takers[heading][spelling, meaning].add(name)
    groups = []
    for heading, entries in takers.items():
        rows = [[heading, "Meaning", "For"]]
        for (spelling, meaning), names in entries.items():
            listed = ", ".join(name for name in purposes if name in names)
            rows.append([f"`{spelling}`", meaning, "all" if names == set(purposes) else listed])
        groups.append(table(rows))
    return {"commands": table(usages), "options": "\n".join(groups)}


def page_with_tables(command: Path = COMMAND) -> str:
    text = PAGE.read_text(encoding="utf-8")
    for name, made in tables(command).items():
        mark = f"<!-- {name}: made by list_options.py -->\n"
        before, after = text.split(mark)
        text = before + mark + made + re.sub(r"\A(\n?\|.*\n)*", "", after)
    return text


if __name__ == "__main__":
    PAGE.write_text(page_with_tables(*map(Path, sys.argv[1:2])), encoding="utf-8")
