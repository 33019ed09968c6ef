"""The command `python -m taper.export NAME -o model.pt2`, which exports a model by its name."""

import argparse
import sys

from . import _import_torch
from ._options import TASKS, Options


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
    parser.add_argument(
        "-o", "--output", required=True, metavar="FILE", help="the .pt2 or .taper file to write"
    )
    parser.add_argument(
        "--task",
        choices=TASKS,
        metavar="TASK",
        help=f"one of {', '.join(TASKS)}. By default the task follows from the model",
    )
    parser.add_argument(
        "--num-labels", type=int, metavar="N", help="give the model a head for N classes, to be trained"
    )
    parser.add_argument(
        "--inference-only",
        action="store_true",
        help="leave out training mode and the check of gradients, which saves time and memory",
    )
    parser.add_argument("--random-weights", action="store_true", help="download no weights")
    parser.add_argument(
        "--token-types",
        action="store_true",
        help="give a text model token_type_ids even if its tokenizer gives none",
    )
    given = parser.parse_args()
    if given.num_labels is not None and given.num_labels < 1:
        parser.error(f"--num-labels must be positive, not {given.num_labels}")
    options = Options(
        given.task, given.num_labels, not given.random_weights, given.token_types, given.inference_only
    )
    try:
        _import_torch()
        from ._named import export

        report = export(given.name, given.output, options)
    except (RuntimeError, OSError, ValueError, ImportError) as error:
        print(f"{given.name}: {error}", file=sys.stderr)
        return 1
    print(f"{given.output}: {given.name} from {report.library}, checked against eager")
    if report.execution:
        print(f"{given.output}: the task is {report.task}, and the execution is {report.execution}")
    for note in report.notes:
        print(f"{given.output}: {note}", file=sys.stderr)
    return 0


if __name__ == "__main__":
    sys.exit(main())
