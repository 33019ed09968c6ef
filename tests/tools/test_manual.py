"""The manual: its examples run, its links lead somewhere, and its reference has every promised name."""

import pkgutil
import re
import subprocess
import sys

import pytest
from manual import headers, site
from manual.pages import Page, promised

import manual_examples

pytestmark = pytest.mark.unsanitized

# Where PyTorch has the names that are not simply under `torch`.
IN_PYTORCH = {
    r"taper\.(hip|opencl)\b": "torch.cuda",
    r"taper\.autograd\.FunctionCtx": "torch.autograd.function.FunctionCtx",
    r"taper\.profiler\.(EventList|FunctionEvent|Interval)": r"torch.autograd.profiler_util.\1",
    r"(taper\.nn\.(MultiheadAttention|Transformer))\.reset_parameters": r"\1._reset_parameters",
    r"^taper": "torch",
}
# PyTorch sets these on each object, so its classes do not have them.
ATTRIBUTES = (
    r"taper\.profiler\.FunctionEvent\.(cpu_parent|device_type|id|is_\w+|time_range)"
    r"|taper\.fx(\.proxy)?\.Proxy\.node"
)


@pytest.fixture(scope="module")
def reference():
    return site.reference()


def test_the_examples_run_and_print_what_the_pages_show():
    done = subprocess.run([sys.executable, manual_examples.__file__], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize(
    ("shown", "printed", "numbers_vary", "is_match"),
    [
        ("a  1\n", "a 1\n", False, True),
        ("a 1\n", "a 2\n", False, False),
        ("a 1\n", "a 1\nb\n", False, False),
        ("a\n...\nd\n", "a\nb\nc\nd\n", False, True),
        ("took 1.5 ms\n", "took 900 us\n", True, True),
        ("float32 1.5\n", "float64 1.5\n", True, False),
    ],
)
def test_the_comparison_of_outputs(shown, printed, numbers_vary, is_match):
    assert manual_examples.matches(shown, printed, numbers_vary) == is_match


def test_the_reference_describes_every_promised_name(reference):
    pages = [page for section in reference.values() for page in section]
    found = {name for page in pages for name in page.described | page.as_in_pytorch}
    in_c = {name for line in promised("c") for name in re.findall(r"(?i)\btaper_\w+", line)}
    in_python = {name for name in promised("python") if "(" not in name}
    wanted = {*in_c, *in_python, *promised("c++"), *promised("command")}
    assert sorted(wanted - found) == [], "these need a doc comment or a docstring"


def test_what_the_reference_leaves_to_pytorch_is_in_pytorch(reference):
    def is_in_pytorch(name):
        for pattern, replacement in IN_PYTORCH.items():
            name = re.sub(pattern, replacement, name)
        try:
            pkgutil.resolve_name(name)
        except (AttributeError, ImportError):
            return False
        return True

    names = {name for page in reference["Python"] for name in page.as_in_pytorch}
    own = [name for name in sorted(names) if not is_in_pytorch(name) and not re.fullmatch(ATTRIBUTES, name)]
    assert own == [], "these are Taper's own, and need a docstring"


def test_a_comment_describes_the_declarations_up_to_a_blank_line():
    header = headers.Header(
        "// A header.\n#pragma once\n\nnamespace n {\n// Two overloads.\nint f(S s = {});\nint f(int);\n\n"
        "int bare();\n// Not promised.\nint cut();\n// A record.\n"
        "struct S {\n  int a, b;  // Fields.\n};\n}\n"
    )
    page = Page("page.md", "A page")
    headers.write(page, header.groups, "cpp", lambda name: name != "n::cut")
    assert page.described == {"n::f", "n::S", "n::S::a", "n::S::b"}
    assert "int f(S s = {});\nint f(int);" in page.markdown()
    assert "cut" not in page.markdown()


def test_the_site_builds_with_no_broken_link(reference, tmp_path):
    assert site.build(reference, tmp_path)
    assert "taper_program_run_into" in (tmp_path / "site/docs/reference/c.html").read_text()
    for page in (tmp_path / "site").rglob("*.html"):
        assert not re.search(r'<(script|link|img)[^>]*"(https?:)?//', page.read_text()), page


def test_the_readme_lists_every_page():
    listed = str(site.navigation())
    pages = [f"docs/{page.name}" for page in manual_examples.ROOT.glob("docs/*.md")]
    assert [page for page in pages if page not in listed] == []
