"""The project's own rules: patterns that must not appear, and the modules that Python code may import."""

import ast
import re
import sys
from typing import NamedTuple

import check_platform
from check_layers import ROOT


class Rule(NamedTuple):
    files: str
    pattern: str
    message: str
    fix: str | None = None  # What takes the pattern's place.


LIBRARY = r"(src/(?!cli/)|include/).*\.(h|cpp)"
# Only a GPU's own code, and the files that name devices or choose their back end, may ask what a device is.
DEVICE_AWARE = (
    r"src/backends/(gpu|fake)/|src/core/(device\.cpp|dispatch/placement\.cpp|backend\.(h|cpp)|tensor\.h)$"
)
DEVICE_NEUTRAL = rf"(?!{DEVICE_AWARE})(python/)?src/.*\.(h|cpp)"
TEXT = r"(?!tests/data/|.*\.svg$).*"
# The code that changes graphs.
PASSES = r"src/(compiler|quantization|backends/\w+/lowering)/.*\.(h|cpp)"
RULES = [
    Rule(TEXT, r"[ \t\r]+$", "the line ends in white space", ""),
    Rule(TEXT, r"(?<=[^\n])\Z", "the last line has no end", "\n"),
    Rule(TEXT, r"^(<{7}|>{7}) ", "a merge was left unfinished"),
    Rule(r".*\.h", r"\A(?![\s\S]*^#(pragma once|ifndef))", "a header needs `#pragma once`"),
    Rule(
        LIBRARY,
        r"#include <([io]*stream|[fs]stream|locale|regex)>",
        "streams and locales add half a megabyte to a static executable",
    ),
    Rule(
        LIBRARY, r"(?<![\w.])(std::)?(assert|abort|exit)\(", "bad input gets an Error: use check() or fail()"
    ),
    Rule(
        DEVICE_NEUTRAL,
        r"\bis_gpu\b|[=!]= Device(\(\)|\{\})|[=!<>]=? ((\w+::)?Device::Type::(cpu|cuda|hip|opencl))\b",
        "do not ask what kind of device it is: ask backend_of(device) to do the work, or for a capability",
    ),
    Rule(
        r"(src|include|python/src)/.*\.h",
        r"^(?!\s*//).*\bthread_local\b",
        "a thread_local cannot be exported from a DLL: define it in a source file, behind a function",
    ),
    Rule(
        PASSES,
        r"(\.|->)inputs\[\d|(\.|->)op = &|\{&op_|\bnode(\.|->)inputs(\.(insert|erase|\w+_back)\(| = \{)",
        "a pass must not read or build a node's arguments by position: use graph/node_builder.h",
    ),
    Rule(
        r".*(CMakeLists\.txt|\.cmake)",
        r"-ffast-math|-Ofast|-march=native",
        "one binary must be right on every CPU, NaN included",
    ),
    Rule(
        r"tests/.*\.py",
        r"pytest\.(skip|importorskip|mark\.skip|mark\.xfail)",
        "a test that cannot run must fail",
    ),
    Rule(
        r"tests/.*\.py",
        r"^ *(from|import) test_",
        "no file imports a test file: put what they share in tests/support",
    ),
    Rule(
        r"(?!tests/).*\.py",
        r"\bshell\s*=\s*True|\bos\.system\(",
        "users' text must not reach a shell: pass a list",
    ),
]

PEERS = "numpy taper torch torchvision timm transformers"
# Beside the standard library and the project's own modules. The first folder that holds the file counts.
IMPORTS = {
    "python/taper/export/": f"{PEERS} tokenizers",
    "python/taper/utils/tensorboard/": "matplotlib numpy",  # Whoever passes a figure has the first.
    "python/": "numpy typing_extensions",  # The second only for type checkers.
    "tools/unicode_tables.py": "tokenizers",
    "tools/manual/": "taper tree_sitter tree_sitter_cpp",
    "tools/": "tree_sitter tree_sitter_cpp",
    "examples/": f"{PEERS} PIL dask huggingface_hub tokenizers tqdm",
    "bench/": f"{PEERS} ctranslate2 gguf huggingface_hub matplotlib onnx onnxruntime openvino scipy"
    " peft sentence_transformers soundfile tokenizers",
    "tests/": f"{PEERS} PIL huggingface_hub matplotlib onnx onnxruntime pytest safetensors scipy"
    " google hta openai peft selenium sentence_transformers soundfile tensorboard tokenizers tqdm",
}
# Loading a file never runs code from it.
NOT_IN_THE_PACKAGE = {"pickle", "marshal", "shelve"}
MAY_PICKLE = {
    # It unpickles only what a loader and its own workers send each other, through memory that has no name.
    "python/taper/utils/data/_utils/mailbox.py",
    # It writes whole objects. Its unpickler calls only plain constructors and what the user lists.
    "python/taper/_whole_objects.py",
}


def rules_for(path: str) -> list[Rule]:
    return [rule for rule in RULES if re.fullmatch(rule.files, path)]


def fixed(path: str, text: str) -> str:
    for rule in rules_for(path):
        if rule.fix is not None:
            text = re.sub(rule.pattern, rule.fix, text, flags=re.MULTILINE)
    return text


def own_modules(path: str) -> set[str]:
    """What the package, a script or a test finds in the project."""
    folders = [] if path.startswith("python/") else [(ROOT / path).parent]
    if path.startswith(("tests/", "bench/")):
        folders += [ROOT / name for name in ("bench", "examples", "tests/data", "tests/support", "tools")]
    return {
        entry.stem
        for folder in folders
        if folder.is_dir()
        for entry in folder.iterdir()
        if entry.is_dir() or entry.suffix == ".py"
    }


def forbidden_imports(path: str, text: str) -> list[tuple[int, str]]:
    allowed = set(next((names for folder, names in IMPORTS.items() if path.startswith(folder)), "").split())
    allowed |= own_modules(path) | (
        sys.stdlib_module_names - (NOT_IN_THE_PACKAGE if path.startswith("python/") else set())
    )
    if path in MAY_PICKLE:
        allowed.add("pickle")
    try:
        nodes = list(ast.walk(ast.parse(text)))
    except SyntaxError as error:
        return [(error.lineno or 1, error.msg)]
    imported = [
        (node.lineno, alias.name) for node in nodes if isinstance(node, ast.Import) for alias in node.names
    ]
    imported += [
        (node.lineno, node.module or "")
        for node in nodes
        if isinstance(node, ast.ImportFrom) and not node.level
    ]
    return [
        (line, f"{name} is not among the imports that tools/lint_rules.py allows here")
        for line, name in imported
        if name.partition(".")[0] not in allowed
    ]


def violations(path: str, text: str) -> list[str]:
    """`path` is relative to the project's root."""
    found = forbidden_imports(path, text) if path.endswith(".py") else []
    found += check_platform.violations(path, text)
    for rule in rules_for(path):
        matches = re.finditer(rule.pattern, text, re.MULTILINE)
        found += [(text.count("\n", 0, match.start()) + 1, rule.message) for match in matches]
    return [f"{path}:{line}: {message}" for line, message in sorted(found)]
