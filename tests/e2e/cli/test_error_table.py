"""docs/errors.md quotes only what the source can say."""

import ast
import re

from support.programs import ROOT

LITERAL = r'"((?:\\.|[^"\\\n])*)"'


def messages_in_source():
    """Literals with only a comma or a line break between them count as one."""
    texts = []
    for path in (ROOT / "python").rglob("*.py"):
        nodes = ast.walk(ast.parse(path.read_text()))
        texts += [str(node.value) for node in nodes if isinstance(node, ast.Constant)]
    for path in (ROOT / "src").rglob("*.*"):
        if path.suffix in (".cpp", ".h"):
            source = re.sub(r"'\\?.'", "", re.sub(r"(?m)^\s*//.*", "", path.read_text()))
            texts += re.findall(LITERAL, re.sub(r'(?<!\\)",?\s*\n\s*"', "", source))
    return "\n".join(texts)


def test_every_quoted_fragment_is_in_a_message():
    tables = (ROOT / "docs" / "errors.md").read_text().split("| The message holds |")[1:]
    cells = re.findall(r"(?m)^\| (`.*?) \|", "".join(tables))
    fragments = [fragment for cell in cells for fragment in re.findall("`(.*?)`", cell)]
    assert len(fragments) > 50
    messages = messages_in_source()
    assert [fragment for fragment in fragments if fragment not in messages] == []
