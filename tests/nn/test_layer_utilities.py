"""The rest of nn.utils, DataParallel, containers' operators and nn.init's lesser names, beside PyTorch's."""

import pytest
import torch

import taper
from layer_calls import gradients, names_for, with_known_state
from oracle import assert_same_in_both, data

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")

# `net` is a convolution, a batch norm and a linear layer in eval mode, and `grads()` lists its gradients.
CALLS = [
    "utils.parameters_to_vector(net.parameters()), utils.parameters_to_vector([x(2, 2)]).requires_grad",
    "utils.vector_to_parameters(x(34), net.parameters()), net.state_dict()",
    "utils.get_total_norm(grads(), 'inf'), utils.get_total_norm(x(3), 1), utils.get_total_norm([])",
    "utils.clip_grads_with_norm_(net.parameters(), 0.5, utils.get_total_norm(grads())), grads()",
    "utils.clip_grad_norm(net.parameters(), 0.5), grads()",
    "utils.fuse_conv_bn_eval(net[0], net[1]).state_dict(), net.state_dict()",
    "utils.fuse_conv_bn_eval(known(nn.ConvTranspose1d(3, 2, 2, bias=False)).eval(), net[1], True).weight",
    "utils.fuse_linear_bn_eval(known(nn.Linear(3, 2)).eval(), net[1]).state_dict()",
    "utils.fuse_conv_bn_weights(x(2, 1, 3), None, x(2), x(2).exp(), 0.1, None, None)",
    "utils.fuse_linear_bn_weights(x(2, 3), x(2), x(1), x(1).exp(), 0.1, x(1), x(1))",
    "utils.convert_conv2d_weight_memory_format(net, torch.channels_last)[0].weight.stride()",
    "utils.convert_conv3d_weight_memory_format(nn.Conv3d(2, 3, 2), torch.channels_last_3d).weight.stride()",
    "[(*p.shape, str(p.device), p.requires_grad) for p in utils.skip_init(nn.Linear, 2, 3).parameters()]",
    "utils.stateless.functional_call(net, {'0.bias': x(2)}, x(1, 3, 2, 2))",
    "nn.DataParallel(net)(x(2, 3, 2, 2)), list(nn.DataParallel(net, [0, 1]).state_dict())",
    "nn.parallel.data_parallel(net, x(2, 3, 2, 2), [0]) if is_taper else net(x(2, 3, 2, 2))",
    "nn.factory_kwargs({'device': 'cpu', 'factory_kwargs': {'dtype': None}}) ",
    "[type(m).__name__ for m in (*net[:2] * 2, *2 * net[:1], *net[:1].__imul__(2))]",
    "list((nn.ParameterDict({'b': x(1)}) | nn.ParameterDict({'a': x(2)})).copy().items())",
    "(d := nn.ParameterDict({'a': x(1), 'b': x(1)})).setdefault('c', x(2)), d.popitem(), [*reversed(d)]",
    "list(nn.ParameterDict().fromkeys('ba', x(1)).items())",
    "nn.grad.conv1d_input((1, 4, 6), x(2, 2, 3), x(1, 2, 3), 2, 1, 1, 2)",
    "nn.grad.conv2d_weight(x(2, 3, 4, 4), (2, 3, 2, 2), x(2, 2, 2, 2), dilation=2)",
    "init.dirac_(x(4, 3, 2), 2), init.dirac(x(3, 2, 3, 3)), init.eye(x(2, 3)), init.constant(x(2), 3)",
    "(init.sparse_(x(10, 3), 0.25) == 0).sum(0), (init.sparse(x(4, 3), 0.5) == 0).sum(0)",
    "init._calculate_correct_fan(x(2, 3, 4), 'fan_out')",
    "known(nn.AdaptiveLogSoftmaxWithLoss(16, 9, [2, 5])).log_prob(x(7, 16))",
    "known(nn.AdaptiveLogSoftmaxWithLoss(16, 9, [2, 5])).predict(x(30, 16))",
    "known(nn.LinearCrossEntropyLoss(3, 4, out_features=(2,), bias=True))(x(5, 3), i(4, 5, 2))",
]


def model_of(torch):
    nn = torch.nn
    return with_known_state(
        torch,
        nn.Sequential(
            nn.Conv2d(3, 2, 2), nn.BatchNorm2d(2), nn.Flatten(), nn.Linear(2, 2, bias=False)
        ).eval(),
    )


@pytest.mark.parametrize("call", CALLS, ids=range(len(CALLS)))
def test_utilities(call):
    def run(torch):
        (names, _), net = names_for(torch), model_of(torch)
        net(data(torch, 4, 3, 2, 2)).square().sum().backward()
        names |= {"net": net, "utils": torch.nn.utils, "init": torch.nn.init, "is_taper": torch is taper}
        names |= {
            "known": lambda m: with_known_state(torch, m),
            "grads": lambda: [p.grad for p in net.parameters()],
        }
        return eval(call, names)

    assert_same_in_both(run)


@pytest.mark.parametrize(
    "name",
    [
        "uniform",
        "normal",
        "xavier_uniform",
        "xavier_normal",
        "kaiming_uniform",
        "kaiming_normal",
        "orthogonal",
    ],
)
def test_the_older_spellings_of_initializers(name):
    def run(torch):
        torch.manual_seed(0)
        return getattr(torch.nn.init, name)(torch.empty(90, 200)).square().mean().log()

    assert_same_in_both(run, atol=0.05)


def test_a_grouped_transposed_convolution_folds_its_batch_norm():
    conv = with_known_state(taper, taper.nn.ConvTranspose1d(4, 6, 2, groups=2)).eval()
    norm, x = with_known_state(taper, taper.nn.BatchNorm1d(6)).eval(), data(taper, 2, 4, 3)
    assert taper.nn.utils.fuse_conv_bn_eval(conv, norm, True)(x).allclose(norm(conv(x)), atol=1e-5)


def test_data_parallel_over_several_devices_equals_its_shares_in_pytorch():
    def run(torch):
        class Net(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.body = model_of(torch).train()

            def forward(self, x, *, more):
                y = self.body(x) * more["scale"] + more["shift"]
                return {"y": y, "loss": y.square().mean(), "none": None}

        net, x, shift = Net(), data(torch, 7, 3, 2, 2, grad=True), data(torch, 7, 2)
        if torch is taper:
            out = torch.nn.DataParallel(net, ["cpu", "cpu"])(x, more={"scale": 2, "shift": shift})
        else:
            first = net(x[:4], more={"scale": 2, "shift": shift[:4]})
            buffers = {name: t.clone() for name, t in net.named_buffers()}
            rest = torch.func.functional_call(net, buffers, x[4:], {"more": {"scale": 2, "shift": shift[4:]}})
            out = {
                "y": torch.cat([first["y"], rest["y"]]),
                "loss": torch.stack([first["loss"], rest["loss"]]),
            }
            out["none"] = None
        return out, gradients(torch, out, [x, *net.parameters()]), list(net.buffers())

    assert_same_in_both(run, atol=1e-4)


@pytest.mark.parametrize("hard", [False, True])
def test_gumbel_softmax_draws_and_differentiates_as_in_pytorch(hard):
    def run(torch):
        torch.manual_seed(0)
        logits, tau = data(torch, 3, 1, grad=True), torch.tensor(0.7, requires_grad=True)
        y = torch.nn.functional.gumbel_softmax(logits.expand(3, 40000), tau, hard, dim=0)
        plain = torch.nn.functional.gumbel_softmax(logits.expand(3, 40000), 2, hard, dim=0)
        moments = y.mean(1), y.square().mean(1), plain.square().mean(1)
        return moments, gradients(torch, moments[0], [logits, tau]), ((y == 0) | (y - 1).abs().lt(1e-6)).all()

    assert_same_in_both(run, atol=0.015)


@pytest.mark.parametrize(
    "call",
    [
        "nn.AdaptiveLogSoftmaxWithLoss(4, 9, [5, 3])",
        "nn.AdaptiveLogSoftmaxWithLoss(4, 9, [9])",
        "nn.AdaptiveLogSoftmaxWithLoss(4, 9, [3])(x(2, 4), torch.tensor([1, 9]))",
        "nn.AdaptiveLogSoftmaxWithLoss(4, 9, [3])(x(2, 4), torch.tensor([1]))",
        "nn.utils.get_total_norm(x(2) / 0, error_if_nonfinite=True)",
        "nn.utils.vector_to_parameters(x(2), [x(3)])",
        "nn.utils.fuse_conv_bn_eval(nn.Conv1d(1, 2, 1), nn.BatchNorm1d(2))",
        "nn.utils.fuse_linear_bn_eval(nn.Linear(1, 2).eval(), nn.BatchNorm1d(3).eval())",
        "nn.utils.skip_init(nn.ReLU)",
        "nn.init.dirac_(x(2, 2))",
        "nn.init.sparse_(x(2), 0.5)",
    ],
)
def test_what_pytorch_refuses(call):
    for library in (torch, taper):
        with pytest.raises((ValueError, RuntimeError, AssertionError)):
            eval(call, names_for(library)[0])
