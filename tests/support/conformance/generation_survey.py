"""`tools/survey --generation`: exports tiny causal models, and compares generation with transformers'."""

import fnmatch
import os
import signal
import tempfile
from pathlib import Path

import transformers as hf
from tqdm import tqdm
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import pool
import text_models
from generation_checks import assert_generates_like

from .running import in_processes, write_section

MOST_SECONDS = 240
EXECUTIONS = ("packed", "stepwise", "whole")


def in_short(error, folder):
    return " ".join(str(error).replace(f"{folder}/", "").split())[:200] or type(error).__name__


def examine(kind):
    """Yields the execution, or None, with the export's notes. Then it yields "" or how generation differs."""
    signal.alarm(MOST_SECONDS)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # An export that fails prints its whole graph.
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.pt2")
        try:
            model = text_models.save_tiny(kind, folder)
            report = text_models.export(folder, path, task="text-generation")
        except Exception as error:
            yield None, [in_short(error, folder)]
            return
        yield report.execution, report.notes
        try:
            assert_generates_like(model, path)
            yield ""
        except Exception as error:
            yield in_short(error, folder)


def main(patterns):
    """Returns the exit status."""
    hf.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        text_models.tiny("gpt2", folder)  # This imports what each process would otherwise import again.
    named = [k for k in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES if any(fnmatch.fnmatchcase(k, p) for p in patterns)]
    kinds = named if patterns else pool.causal()
    executions, failures = {}, {}
    for kind, found, status in tqdm(in_processes(examine, kinds), total=len(kinds), disable=None):
        ended = f"the process ended with {status}"
        executions[kind], notes = found[0] if found else (None, [ended])
        if executions[kind] and (failure := found[1] if found[1:] else ended):
            failures[kind] = failure
            notes = [*notes, f"DIFFERS: {failure}"]
        tqdm.write("; ".join([f"{kind}: {executions[kind] or 'does not export'}", *notes]))
    lines = ["| Execution | Models | Match | Which |", "| --- | ---: | ---: | --- |"]
    for execution in (*EXECUTIONS, None):
        own = [kind for kind in kinds if executions[kind] == execution]
        matches = len(own) - len(failures.keys() & own) if execution else ""
        lines.append(f"| {execution or 'No export'} | {len(own)} | {matches} | {', '.join(own)} |")
    exported = [kind for kind in kinds if executions[kind]]
    cached = [kind for kind in exported if executions[kind] != "whole" and kind not in failures]
    summary = (
        f"Of {len(kinds)} kinds, {len(exported)} export, and {len(cached)} of those generate with a cache"
    )
    lines += ["", f"{summary} and match ({len(cached) / max(len(exported), 1):.0%})."]
    lines += [f"- `{kind}`: {failure}" for kind, failure in sorted(failures.items())]
    print("\n".join(lines))
    if not patterns:
        write_section("tools/survey --generation", lines)
    return 1 if failures else 0
