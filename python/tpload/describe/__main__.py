"""`python -m tpload.describe MODEL_OR_TYPE > mine.json`"""

import argparse
import logging
import sys
import warnings
from pathlib import Path

import transformers

from tpload._errors import Error, RequestError
from tpload.describe import describe


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m tpload.describe",
        description="Writes an architecture file, for --model, from a transformers model's code.",
    )
    parser.add_argument(
        "model", metavar="MODEL_OR_TYPE", help="a model's folder or Hub name, or a model_type"
    )
    parser.add_argument("--trust-remote-code", action="store_true", help="run the model's own code")
    parser.add_argument("--out", type=Path, metavar="FILE", help="in place of standard output")
    arguments = parser.parse_args()
    # They would be about the made-up configs.
    transformers.logging.set_verbosity(logging.CRITICAL)
    warnings.simplefilter("ignore")
    try:
        description = describe(arguments.model, arguments.trust_remote_code)
        if arguments.out:
            arguments.out.write_text(description.text, encoding="utf-8")
        else:
            sys.stdout.write(description.text)
    except (Error, OSError) as error:
        print(f"tpload: error: {error}", file=sys.stderr)
        return 2 if isinstance(error, RequestError) else 1
    for warning in description.warnings:
        print(f"tpload: warning: {warning}", file=sys.stderr)
    return 0


if __name__ == "__main__":
    sys.exit(main())
