"""python -m taper.export NAME -o model.pt2"""

import argparse
import sys

from . import _import_torch, module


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
        "--token-types", action="store_true", help="give a text encoder token_type_ids, for pairs of texts"
    )
    options = parser.parse_args()
    try:
        _import_torch()
        from ._named import find

        found = find(options.name, not options.random_weights, options.token_types)
        module(found.module, *found.inputs, path=options.output, dynamic=found.dynamic)
    except (RuntimeError, OSError, ValueError, ImportError) as error:
        print(f"{options.name}: {error}", file=sys.stderr)
        return 1
    print(f"{options.output}: {options.name} from {found.library}, checked against eager at two shapes")
    return 0


if __name__ == "__main__":
    sys.exit(main())
