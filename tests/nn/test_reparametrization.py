"""Weight and spectral norm, parametrize and prune, beside PyTorch's."""

import copy
import pickle

import pytest
import torch
import torch.nn.utils.prune

import taper
from layer_calls import gradients, names_for, with_known_state
from oracle import assert_same_in_both, data, save, to_torch

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


def names_with_utils(torch):
    (names, _), utils = names_for(torch), torch.nn.utils
    names |= {"utils": utils, "new": utils.parametrizations, "P": utils.parametrize, "prune": utils.prune}
    names["known"] = lambda module: with_known_state(torch, module)
    return names


def described(module):
    state = [(name, t.detach().clone()) for name, t in module.state_dict().items()]
    return type(module).__name__, state, [(name, p.requires_grad) for name, p in module.named_parameters()]


LINEAR, SQUARE, TALL = (f"known(nn.Linear(4, {outputs}))" for outputs in (3, 4, 6))
CONV, TRANSPOSED = "known(nn.Conv1d(2, 3, 2))", "known(nn.ConvTranspose1d(2, 3, 2))"
UNDO = "P.remove_parametrizations(m, 'weight')"
# How a layer is changed, how that is undone, and whether the change draws random numbers.
CHANGES = [
    (f"utils.weight_norm({LINEAR})", "utils.remove_weight_norm(m)", False),
    (f"utils.weight_norm({CONV}, dim=None)", "utils.remove_weight_norm(m)", False),
    (
        "utils.weight_norm(known(nn.GRU(4, 3)), 'weight_hh_l0', 1)",
        "utils.remove_weight_norm(m, 'weight_hh_l0')",
        False,
    ),
    (f"utils.spectral_norm({LINEAR})", "utils.remove_spectral_norm(m)", True),
    (f"utils.spectral_norm({TRANSPOSED}, n_power_iterations=3)", "utils.remove_spectral_norm(m)", True),
    (f"new.weight_norm({CONV})", UNDO, False),
    (f"new.weight_norm({LINEAR}, 'bias', None)", "P.remove_parametrizations(m, 'bias')", False),
    (f"new.spectral_norm({CONV}, dim=-1)", UNDO, True),
    (f"new.spectral_norm({TRANSPOSED})", "P.remove_parametrizations(m, 'weight', False)", True),
    ("new.spectral_norm(known(nn.LayerNorm(4)))", UNDO, False),
    (f"new.orthogonal({SQUARE})", UNDO, False),
    (f"new.orthogonal({LINEAR})", UNDO, True),
    (f"new.orthogonal({TALL}, orthogonal_map='cayley')", UNDO, True),
    (f"new.orthogonal({CONV}, orthogonal_map='matrix_exp', use_trivialization=False)", UNDO, False),
    (f"new.spectral_norm(new.weight_norm({LINEAR}))", UNDO, True),
    (f"prune.identity({LINEAR}, 'bias')", "prune.remove(m, 'bias')", False),
    (f"prune.l1_unstructured({LINEAR}, 'weight', 0.3)", "prune.remove(m, 'weight')", False),
    (f"prune.l1_unstructured({LINEAR}, 'weight', 5, x(3, 4))", "prune.remove(m, 'weight')", False),
    (f"prune.ln_structured({CONV}, 'weight', 1, 2, 0)", "prune.remove(m, 'weight')", False),
    (f"prune.custom_from_mask({LINEAR}, 'weight', m(3, 4))", "prune.remove(m, 'weight')", False),
    (f"prune.random_unstructured({LINEAR}, 'weight', 0.5)", "prune.remove(m, 'weight')", True),
    (f"prune.random_structured({LINEAR}, 'weight', 2, -1)", "prune.remove(m, 'weight')", True),
    (
        f"prune.ln_structured(prune.l1_unstructured(prune.ln_structured({TALL}, 'weight', 0.5, 1, 0), "
        "'weight', 0.25), 'weight', 0.4, float('inf'), 0)",
        "prune.remove(m, 'weight')",
        False,
    ),
]


@pytest.mark.parametrize(("change", "undo", "is_random"), CHANGES, ids=range(len(CHANGES)))
def test_a_changed_layer_trains_as_in_pytorch(change, undo, is_random):
    drawn = {}

    def run(library):
        names = names_with_utils(library)
        module, x = eval(change, names), data(library, 2, 4)
        if library is torch:
            drawn.update(copy.deepcopy(module.state_dict()))
        if is_random:
            module.load_state_dict(drawn)
        if library is taper:  # PyTorch cannot pickle a parametrized module.
            module = pickle.loads(pickle.dumps(module))
        seen, optimizer = [described(module)], library.optim.SGD(module.parameters(), 0.1)
        for training in (True, True, False):
            # The two calls share a backward pass, as a GAN's discriminator's do.
            outputs = module.train(training)(x), module(x + 1)
            for p, grad in zip(module.parameters(), gradients(library, outputs, list(module.parameters()))):
                p.grad = grad
            optimizer.step()
            seen.append(outputs)
        return seen, described(module), described(eval(undo, names | {"m": module})), module(x)

    assert_same_in_both(run, atol=1e-4)


@pytest.mark.parametrize("shape", [(4, 4), (5, 3), (2, 3, 5)])
@pytest.mark.parametrize(
    "options", ["", "orthogonal_map='cayley'", "orthogonal_map='householder', use_trivialization=False"]
)
def test_an_orthogonal_weight_starts_from_its_value_and_can_be_assigned(shape, options):
    def run(library):
        names, module = names_with_utils(library), library.nn.Module()
        module.weight = library.nn.Parameter(data(library, *shape))
        first = eval(f"new.orthogonal(m, {options})", names | {"m": module}).weight
        module.weight = -first.detach().flip(-1)
        return first, module.weight

    assert_same_in_both(run)


def test_a_new_spectral_norm_starts_near_1_and_a_complex_weight_stays_unitary():
    taper.manual_seed(0)
    new = taper.nn.utils.parametrizations
    weight = to_torch(new.spectral_norm(taper.nn.Linear(9, 5)).weight)
    assert abs(torch.linalg.matrix_norm(weight, 2) - 1) < 0.03
    layer = new.orthogonal(taper.nn.Linear(2, 3, dtype=taper.complex64))
    layer.parametrizations.weight.original.data += taper.randn(3, 2, dtype=taper.complex64)
    assert (layer.weight.mH @ layer.weight - taper.eye(2)).abs().max() < 1e-5


def test_the_old_weight_norms_state_loads_into_the_new():
    def run(library):
        names = names_with_utils(library)
        layer = eval("new.weight_norm(nn.Linear(4, 3))", names)
        layer.load_state_dict(eval(f"utils.weight_norm({LINEAR})", names).state_dict())
        return layer.weight

    assert_same_in_both(run)


def test_parametrizations_of_ones_own():
    def run(torch):
        nn, P, calls = torch.nn, torch.nn.utils.parametrize, []

        class Symmetric(nn.Module):
            def forward(self, X):
                calls.append(1)
                return X.triu() + X.triu(1).T

            def right_inverse(self, A):
                return A.triu()

        class RankOne(nn.Module):
            def forward(self, u, v):
                return u.outer(v)

            def right_inverse(self, Z):
                return Z[:, 0].clone(), Z[0] / Z[0, 0]

        layer, other = (with_known_state(torch, nn.Linear(3, 3)) for _ in range(2))
        layer.register_buffer("table", data(torch, 2, 2))
        weight = layer.weight
        P.register_parametrization(layer, "weight", Symmetric())
        P.register_parametrization(layer, "table", RankOne())
        seen = [described(layer), layer.parametrizations.weight.original is weight, layer.table]
        layer.weight = data(torch, 3, 3, seed=5)
        calls.clear()
        with P.cached():
            seen += [layer.weight is layer.weight, len(calls)]
        twin = copy.deepcopy(layer)
        P.register_parametrization(twin, "weight", nn.Tanh())
        P.transfer_parametrizations_and_params(twin, other, "weight")
        seen += [twin.weight, described(other), other.weight]
        P.remove_parametrizations(layer, "weight")
        seen += [described(layer), layer.weight is weight]
        seen += [P.is_parametrized(layer), P.is_parametrized(layer, "weight"), isinstance(twin, nn.Linear)]
        seen += [isinstance(twin.parametrizations.weight, P.ParametrizationList)]
        return (
            seen,
            P.type_before_parametrizations(twin).__name__,
            described(P.remove_parametrizations(layer, "table")),
        )

    assert_same_in_both(run)


def test_global_pruning_and_methods_of_ones_own():
    def run(torch):
        names = names_with_utils(torch)
        prune, net = names["prune"], eval("known(nn.Sequential(nn.Linear(4, 3), nn.Linear(3, 5)))", names)

        class EveryOther(prune.BasePruningMethod):
            PRUNING_TYPE = "unstructured"

            def compute_mask(self, t, default_mask):
                mask = default_mask.clone()
                mask.view(-1)[::2] = 0
                return mask

        seen = [prune.is_pruned(net)]
        EveryOther.apply(net[0], "weight")
        EveryOther.apply(net[0], "weight")
        scores = {(net[1], "bias"): data(torch, 5, seed=3)}
        targets = [(net[0], "weight"), (net[1], "weight"), (net[1], "bias")]
        prune.global_unstructured(targets, prune.L1Unstructured, scores, amount=0.4)
        (hook,) = net[0]._forward_pre_hooks.values()
        seen += [prune.is_pruned(net), described(net), hook._tensor_name, [type(m).__name__ for m in hook]]
        t = data(torch, 4, 6)
        seen += [
            m.prune(t) for m in (prune.Identity(), prune.LnStructured(2, "fro"), prune.CustomFromMask(t > 0))
        ]
        seen += [
            (m.prune(t) == 0).sum() for m in (prune.RandomUnstructured(0.3), prune.RandomStructured(0.5, 0))
        ]
        return seen, isinstance(hook, prune.PruningContainer)

    assert_same_in_both(run)


@pytest.mark.parametrize(
    "call",
    [
        "utils.weight_norm(utils.weight_norm(m))",
        "utils.spectral_norm(m, n_power_iterations=0)",
        "utils.remove_spectral_norm(m)",
        "utils.weight_norm(nn.LazyLinear(2))",
        "new.orthogonal(m, 'bias')",
        "new.orthogonal(m, orthogonal_map='qr')",
        "P.register_parametrization(m, 'size', nn.Tanh())",
        "P.register_parametrization(m, 'weight', nn.Flatten(0))",
        "setattr(P.register_parametrization(m, 'weight', nn.Tanh()), 'weight', x(3, 4))",
        "P.remove_parametrizations(new.weight_norm(m), 'weight', False)",
        "P.remove_parametrizations(m, 'weight')",
        "prune.l1_unstructured(m, 'weight', 13)",
        "prune.l1_unstructured(m, 'weight', 1.5)",
        "prune.ln_structured(m, 'bias', 1, 2, 0)",
        "prune.remove(m, 'weight')",
    ],
)
def test_what_pytorch_refuses(call):
    for library in (torch, taper):
        with pytest.raises((ValueError, RuntimeError)):
            eval(call, names_with_utils(library) | {"m": library.nn.Linear(4, 3)})


def test_a_refused_change_leaves_the_layer_as_it_was():
    names = names_with_utils(taper) | {"m": (layer := taper.nn.Linear(4, 3))}
    before = repr(described(layer))
    for call in (
        "prune.l1_unstructured(m, 'weight', 13)",
        "P.register_parametrization(m, 'weight', nn.Flatten(0))",
    ):
        with pytest.raises(ValueError):
            eval(call, names)
    assert repr(described(layer)) == before


@pytest.mark.parametrize(
    "change",
    [
        "new.weight_norm(m)",
        "new.orthogonal(m)",
        "utils.weight_norm(m)",
        "prune.l1_unstructured(m, 'weight', 5)",
    ],
)
def test_a_part_of_a_loaded_program_is_changed_as_a_layer_is(change, tmp_path):
    def run(library):
        net = with_known_state(torch, torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh()))
        if library is taper:
            net = taper.load(save(tmp_path / "net.pt2", net, data(torch, 2, 4))).requires_grad_()
        eval(change, names_with_utils(library) | {"m": net.get_submodule("0")})
        output = net(data(library, 2, 4))
        # The part's class must not be mistaken for the layer's.
        layer = eval(
            change, names_with_utils(library) | {"m": with_known_state(library, library.nn.Linear(4, 4))}
        )
        return output, gradients(library, output, list(net.parameters())), layer(data(library, 2, 4))

    assert_same_in_both(run, atol=1e-4)
