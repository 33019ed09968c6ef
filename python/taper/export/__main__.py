"""The command `python -m taper.export NAME -o model.pt2`, which exports a model by its name."""

import argparse
import sys

from . import _export, _import_torch


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m taper.export",
        description="Exports a timm, torchvision or transformers model, and checks it against eager.",
    )
    parser.add_argument(
        "name",
        metavar="NAME",
        help="a model's name or folder; may start with timm:, torchvision: or transformers:",
    )
    parser.add_argument("-o", "--output", required=True, metavar="FILE", help="the .pt2 archive to write")
    parser.add_argument("--random-weights", action="store_true", help="download no weights")
    parser.add_argument(
        "--token-types",
        action="store_true",
        help="give a text model token_type_ids even if its tokenizer gives none",
    )
    options = parser.parse_args()
    try:
        _import_torch()
        from ._named import find

        found = find(options.name, not options.random_weights, options.token_types)
        refusals = _export(found.module, found.inputs, options.output, found.dynamic, {})
    except (RuntimeError, OSError, ValueError, ImportError) as error:
        print(f"{options.name}: {error}", file=sys.stderr)
        return 1
    print(f"{options.output}: {options.name} from {found.library}, checked against eager")
    for refusal in refusals:
        print(f"{options.output}: {refusal}", file=sys.stderr)
    return 0


if __name__ == "__main__":
    sys.exit(main())
