"""Finds the comma operator, which C++ code may use only in a `for` header or a fold expression.

Clang's -Wcomma is not enough: it passes over templates, and over calls that return nothing.
"""

import re

import tree_sitter
import tree_sitter_cpp

LANGUAGE = tree_sitter.Language(tree_sitter_cpp.language())
COMMAS = tree_sitter.Query(LANGUAGE, "(comma_expression) @comma")
# The parser does not expand macros, so these are replaced with what they amount to.
MACROS = {
    r'^TAPER_OP\(\s*\w+,(\s*"(\\.|[^"\\])*")+\)': "Rules rules =",
    r"\bHWY_(FLATTEN|INLINE|NOINLINE|RESTRICT|ATTR)\b": "",
    r"\bEITHER\(([^,()]*),[^()]*\)": r"\1",
}


def without_macros(text: str) -> str:
    """Every line keeps its number."""
    for macro, replacement in MACROS.items():
        for match in reversed(list(re.finditer(macro, text, re.MULTILINE))):
            expansion = match.expand(replacement)
            lost_lines = match[0].count("\n") - expansion.count("\n")
            text = text[: match.start()] + expansion + "\n" * lost_lines + text[match.end() :]
    return text


def violations(path: str, text: str) -> list[str]:
    if not path.endswith((".h", ".c", ".cpp")):
        return []
    tree = tree_sitter.Parser(LANGUAGE).parse(without_macros(text).encode())
    commas = tree_sitter.QueryCursor(COMMAS).captures(tree.root_node).get("comma", [])
    lines = {
        comma.start_point.row + 1
        for comma in commas
        if comma.parent and comma.parent.type not in ("for_statement", "comma_expression")
    }
    return [
        f"{path}:{line}: write separate statements in place of the comma operator" for line in sorted(lines)
    ]
