"""What `tpload inspect --json` says of a checkpoint."""

import json
from pathlib import Path

from support.command import run


def facts_of(checkpoint, *options):
    return json.loads(run("inspect", checkpoint, "--json", *options).succeeded().stdout)


def files_read(checkpoint):
    return [Path(file["path"]).name for file in facts_of(checkpoint)["files"]]
