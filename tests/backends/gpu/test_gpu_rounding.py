"""No compiler fuses a product into a sum but where a kernel asks for that. It could do so for only one of
two computations of a value, which would then differ from itself."""

import re
import subprocess

import pytest
import torch

import taper
from oracle import command, save

pytestmark = pytest.mark.usefixtures("scratch")


def above_the_least(x, y):
    return x * y - (x * y).amin(-1, keepdim=True)


def kernels_of(function, architecture, folder):
    path = save(folder / "m.pt2", function, torch.randn(70, 70), torch.randn(70, 70))
    command("compile", path, "--arch", architecture, "-o", folder / "kernels")
    return folder / "kernels"


def fused_in_ptx(folder):
    texts = [taper._C._gpu.ptx_of(path.read_text()) for path in folder.glob("*.cu")]
    # The assembler may still fuse what has no rounding mode.
    assert texts and not any(re.search(r"\b(add|sub|mul)\.f32", text) for text in texts)
    return sum(text.count("fma.rn.f32") for text in texts)


def fused_in_amd_code(folder):
    texts = []
    for path in folder.glob("*.hsaco"):
        binary = path.read_bytes()
        (folder / "code").write_bytes(binary[binary.index(b"\x7fELF") :])  # It may be in a bundle.
        texts.append(subprocess.check_output(["llvm-objdump-15", "-d", folder / "code"], text=True))
    assert texts and all("s_endpgm" in text for text in texts)
    return sum(len(re.findall(r"v_(?:pk_)?(?:fma|fmac|mac|mad)_f32", text)) for text in texts)


COUNTERS = [("sm_90", fused_in_ptx), ("gfx90a", fused_in_amd_code)]


@pytest.mark.parametrize(("architecture", "count_fused"), COUNTERS)
def test_a_rows_formula_rounds_each_product(tmp_path, architecture, count_fused):
    folder = kernels_of(above_the_least, architecture, tmp_path)
    assert any(folder.glob("taper_fused_rows-*")) and count_fused(folder) == 0


@pytest.mark.parametrize(("architecture", "count_fused"), COUNTERS)
def test_a_matrix_product_keeps_its_fused_instructions(tmp_path, architecture, count_fused):
    assert count_fused(kernels_of(lambda a, b: a @ b, architecture, tmp_path)) >= 8
