"""The operators that neither the table nor op_db calls. Most are other spellings of those that they do."""

import contextlib
import warnings

import pytest
import torch
from check_layers import ROOT
from torch.utils._python_dispatch import TorchDispatchMode

import taper
from conformance import compare, suite
from conformance.calls import Call
from operator_checks import PACKED, TABLE, overload
from quantized_calls import CALLS, OWN
from training_table import ROWS

x, y = torch.rand(2, 4, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0)) * 0.8 + 0.1
n, v = (x * 5).long(), x[0].sort()[0]
POLYNOMIALS = [f"{shifted}chebyshev_polynomial_{k}" for shifted in ("", "shifted_") for k in "tuvw"]
POLYNOMIALS += (
    "hermite_polynomial_h hermite_polynomial_he laguerre_polynomial_l legendre_polynomial_p".split()
)
GROUPS = {
    """_sample_dirichlet _standard_gamma _unique adjoint arcsinh arctanh det detach_copy inverse nuclear_norm
    poisson random_ slogdet special_digamma special_erfc special_erfinv special_exp2 special_expm1
    special_gammaln special_i0 special_log1p special_logit special_psi special_sinc""": (x,),
    "arccosh fix special_round": (x * 5 + 1,),
    "bernoulli_.Tensor special_gammainc special_gammaincc special_xlogy": (x, y),
    "binomial": (n.double(), y),
    "float_power.Tensor_Scalar histogramdd.int_bins matrix_power native_channel_shuffle": (x[None], 2),
    "polygamma_ random_.to split_copy.Tensor": (x, 2),
    "special_xlog1py.other_scalar special_xlogy.other_scalar xlogy.Scalar_Other": (x, 2),
    " ".join(f"special_{name}.n_scalar" for name in POLYNOMIALS): (x, 3),
    "special_log_softmax special_softmax special_multigammaln unique_dim_consecutive": (x, 1),
    "special_logsumexp squeeze_.dims squeeze_copy.dims": (x[:, None], [1]),
    "special_zeta.other_scalar": (x + 2, 3),
    """float_power.Scalar normal.float_Tensor special_xlog1py.self_scalar special_xlogy.self_scalar
    special_zeta.self_scalar xlogy.Scalar_Self""": (2.5, x),
    " ".join(f"bitwise_{how}.Scalar_Tensor" for how in "and or xor left_shift right_shift".split()): (13, n),
    "isin.Scalar_Tensor": (2, n),
    "bucketize.Scalar": (0.5, v),
    "bartlett_window blackman_window hamming_window kaiser_window fft_fftfreq fft_rfftfreq": (7,),
    "bartlett_window.periodic blackman_window.periodic hamming_window.periodic kaiser_window.periodic": (
        7,
        False,
    ),
    "hamming_window.periodic_alpha kaiser_window.beta": (7, True, 0.6),
    "hamming_window.periodic_alpha_beta": (7, True, 0.6, 0.3),
    "conj view_as_real_copy": (x + 1j * y,),
    "view_as_complex_copy": (x.view(8, 2),),
    "view_copy.dtype": (x, torch.int32),
    "_pad_circular": (x, [1, 2]),
    "as_strided_": (x, [2, 3], [1, 4], 2),
    "divide.Scalar_mode": (x, 0.3, {"rounding_mode": "floor"}),
    "divide.Tensor_mode": (x, y, {"rounding_mode": "trunc"}),
    "ger": (v, y[0]),
    "gradient.array": (x, {"dim": [1, 0]}),
    "gradient.scalararray": (x, {"spacing": 2, "dim": [1]}),
    "gradient.tensorarrayint": (x, {"spacing": [v], "dim": 1}),
    "linalg_cond.p_str": (x, "nuc"),
    "linalg_matrix_rank linalg_pinv": (x, 0.2),
    "linalg_matrix_rank.tol_tensor linalg_pinv.rcond_tensor": (x, v[0]),
    "moveaxis.intlist": (x, [0], [1]),
    "nll_loss2d": (x.view(1, 4, 2, 2), n[0].view(1, 2, 2) % 4),
    "norm.ScalarOpt_dim_dtype": (x.float(), 3, [1], True, {"dtype": torch.float64}),
    "norm.ScalarOpt_dtype": (x.float(), 3, {"dtype": torch.float64}),
    "nuclear_norm.dim": (x.view(2, 2, 4), [0, 2]),
    "orgqr": (x, v),
    "row_stack": ([x, v],),
    "select_copy.int slice_copy.Tensor": (x, 1, 2),
    "stft.center": (x.flatten(), 4, 2, 4, v, True, "reflect", False, None, True),
    "vander": (v, 3),
}
SPELLINGS = {f"aten::{name}": arguments for names, arguments in GROUPS.items() for name in names.split()}
# Refs that op_db reaches are made of the first, and test_numerics.py, test_detectors.py and test_reader.py
# have the rest.
ELSEWHERE = """
    taper::align taper::align_backward taper::eigenvalues taper::gamma_derivative taper::part_of_float
    taper::rank_rows taper::row_order taper::running_extreme taper::singular_values taper::special_beta
    taper::spread_windows aten::_standard_gamma_grad aten::_grouped_mm
    aten::_dirichlet_grad taper::sample_von_mises
    taper::grouped_outer taper::print_value transformers::grouped_mm_fallback
    torchvision::_roi_align_backward torchvision::deform_conv2d torchvision::nms torchvision::roi_align
""".split()


@pytest.mark.parametrize("name", SPELLINGS)
def test_spelling(name):
    *args, kwargs = SPELLINGS[name] if isinstance(SPELLINGS[name][-1], dict) else (*SPELLINGS[name], {})
    call = Call(overload(torch.ops.aten, name), (tuple(args), kwargs))
    for check in (compare.check_values, compare.check_compiled, compare.check_meta, compare.check_gradients):
        is_refused = (name, check) == ("aten::as_strided_", compare.check_gradients)
        with pytest.raises(taper.Error, match="requires grad") if is_refused else contextlib.nullcontext():
            check(call, "cpu")


def test_every_operator_is_tested():
    reached = set()

    class Reach(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            reached.add(operator.name())
            return operator(*args, **(kwargs or {}))

    with warnings.catch_warnings(action="ignore"):
        for entry in suite.ENTRIES.values():
            for sample in entry.sample_inputs("cpu", suite.usual_dtype(entry)):
                for is_above in (True, False):
                    with contextlib.suppress(Exception), torch.inference_mode(is_above), Reach():
                        entry.op(sample.input, *sample.args, **sample.kwargs)
    forms = {line.partition("(")[0] for line in (ROOT / "src/ops/aten/variants.txt").read_text().splitlines()}
    assert set(TABLE) - reached - forms - {*ROWS, *PACKED, *SPELLINGS, *ELSEWHERE, *CALLS, *OWN} == set()
    assert {*ROWS, *ELSEWHERE} <= set(TABLE)
