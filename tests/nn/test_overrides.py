"""What a subclass overrides, and what a script hooks, is called as in PyTorch."""

import copy

import pytest
import torch

import taper
from oracle import assert_same_in_both, data
from trial import agree, load

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


def with_fixed_weights(t, module):
    for i, parameter in enumerate(module.parameters()):
        parameter.data = data(t, *parameter.shape, seed=i) / 2
    return module


def spying(base, method, seen):
    def spy(self, *args, **kwargs):
        seen.append(method)
        return getattr(base, method)(self, *args, **kwargs)

    return type("Spy", (base,), {method: spy})


ENCODER, DECODER = "TransformerEncoderLayer(4, 2, 8)", "TransformerDecoderLayer(4, 2, 8)"


@pytest.mark.parametrize(
    ("layer", "shapes", "methods"),
    [
        ("Linear(3, 2)", [(3,)], "reset_parameters"),
        ("Bilinear(3, 2, 1)", [(3,), (2,)], "reset_parameters"),
        ("Conv1d(1, 1, 1)", [(1, 2)], "reset_parameters _conv_forward"),
        ("Conv3d(1, 1, 1, padding_mode='circular')", [(1, 2, 2, 2)], "_conv_forward"),
        ("ConvTranspose2d(1, 1, 1)", [(1, 2, 2)], "reset_parameters _output_padding"),
        ("BatchNorm1d(2)", [(3, 2)], "reset_parameters reset_running_stats _check_input_dim"),
        ("InstanceNorm1d(2)", [(2, 3)], "_check_input_dim _apply_instance_norm"),
        *((norm, [(3, 2)], "reset_parameters") for norm in ("LayerNorm(2)", "RMSNorm(2)", "GroupNorm(1, 2)")),
        ("PReLU()", [(2,)], "reset_parameters"),
        ("Embedding(3, 2, 0)", None, "reset_parameters _fill_padding_idx_with_zero"),
        *((f"{kind}(3, 2)", [(4, 3)], "reset_parameters") for kind in ("RNN", "LSTM", "GRUCell")),
        ("MultiheadAttention(4, 2)", [(3, 4)] * 3, "_reset_parameters"),
        (ENCODER, [(3, 4)], "_sa_block _ff_block"),
        (DECODER, [(3, 4)] * 2, "_sa_block _mha_block _ff_block"),
        ("Transformer(4, 2, 1, 1, 8)", [(3, 4)] * 2, "_reset_parameters"),
    ],
)
def test_a_layers_method_is_called_as_often_as_in_pytorch(layer, shapes, methods):
    def run(t):
        seen, (name, _, arguments) = [], layer.partition("(")
        for method in methods.split():
            module = eval(f"kind({arguments}", {"kind": spying(getattr(t.nn, name), method, seen)})
            module(*([t.tensor([1])] if shapes is None else [t.ones(shape) for shape in shapes]))
        assert set(seen) == set(methods.split())
        return seen

    agree(run)


def test_reset_parameters():
    class Zeroed(taper.nn.Linear):
        def reset_parameters(self):
            taper.nn.init.zeros_(self.weight)

    assert Zeroed(3, 3).weight.abs().sum().item() == 0


def test_conv_forward():
    class Masked(taper.nn.Conv2d):
        def _conv_forward(self, x, weight, bias):
            return taper.nn.functional.conv2d(x, weight * 0)

    assert Masked(1, 1, 1)(taper.ones(1, 1, 1, 1)).item() == 0


def test_a_block_in_a_stack_gets_additive_masks_and_the_causal_hint():
    def run(t):
        hints = []

        class Biased(t.nn.TransformerEncoderLayer):
            def _sa_block(self, x, attn_mask, key_padding_mask, is_causal=False):
                hints.append(is_causal)
                return super()._sa_block(x, attn_mask + data(t, 3, 3), key_padding_mask)

        stack = with_fixed_weights(t, t.nn.TransformerEncoder(Biased(4, 2, 8, 0.0), 2))
        return [stack(data(t, 3, 2, 4), t.ones(3, 3).triu(n).bool()) for n in (1, 2)], hints

    assert_same_in_both(run)


@pytest.mark.parametrize("nested", [True, False])
@pytest.mark.parametrize("padding", [[0, 1, 1], [0, 1, 0]])
def test_an_encoder_gives_zeros_for_padding_where_pytorch_does(nested, padding):
    def run(t):
        layer = t.nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
        stack = with_fixed_weights(t, t.nn.TransformerEncoder(layer, 2, t.nn.LayerNorm(4), nested)).eval()
        inputs = data(t, 2, 3, 4), None, t.tensor([[0, 0, 0], padding]).bool()
        return stack(*inputs), t.no_grad()(stack)(*inputs)

    assert_same_in_both(run)


def test_base_classes():
    def run(t):
        bases = """batchnorm._BatchNorm batchnorm._NormBase instancenorm._InstanceNorm conv._ConvNd
        conv._ConvTransposeNd loss._Loss loss._WeightedLoss dropout._DropoutNd rnn.RNNBase rnn.RNNCellBase
        pooling._MaxPoolNd pooling._AvgPoolNd pooling._AdaptiveAvgPoolNd activation.Hardtanh""".split()
        layers = [name for name in dir(taper.nn) if name[0].isupper() and name != "Parameter"]
        return {
            base: [name for name in layers if issubclass(getattr(t.nn, name), eval(base, vars(t.nn.modules)))]
            for base in bases
        }

    agree(run)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    ("method", "action"),
    [
        ("train", "net.eval()"),
        ("_apply", "net.double().to(t.float32).cpu()"),
        ("apply", "net.apply(id)"),
        ("state_dict", "net.state_dict()"),
        ("_save_to_state_dict", "net.state_dict()"),
        ("_load_from_state_dict", "net.load_state_dict(net.state_dict())"),
        ("named_modules", "list(net.parameters())"),
        ("extra_repr", "repr(net)"),
        ("_get_name", "repr(net)"),
    ],
)
def test_a_parent_calls_its_childs_override(method, action, compiled):
    def run(t):
        seen = []
        child = spying(t.nn.Linear, method, seen)(2, 2)
        net = t.nn.Sequential(taper.compile(child) if compiled and t is taper else child)
        eval(action, {"net": net, "t": t})
        return len(seen)

    assert 0 < run(torch) <= run(taper)


def test_apply_reaches_what_an_override_adds_and_leaves_a_callers_buffer_alone():
    def run(t):
        class Cached(t.nn.Linear):
            def _apply(self, fn, recurse=True):
                self.table = fn(self.table)
                return super()._apply(fn, recurse)

        layer, given = Cached(2, 2), t.ones(2)
        layer.table, weight = t.ones(2), layer.weight
        layer.register_buffer("given", given)
        layer(t.ones(2)).sum().backward()
        layer.double()._apply(lambda x: x * 2)
        return layer.table, layer.given, given, layer.weight is weight, weight.grad

    assert_same_in_both(run)


def test_the_state_dicts_overrides_and_hooks():
    def run(t):
        class Renamed(t.nn.Linear):
            _version, note = 2, "new"

            def get_extra_state(self):
                return self.note

            def set_extra_state(self, state):
                self.note = state

            def _load_from_state_dict(self, state, prefix, metadata, *rest):
                if metadata.get("version", 1) < 2:
                    state[f"{prefix}weight"] = state.pop(f"{prefix}kernel").T
                super()._load_from_state_dict(state, prefix, metadata, *rest)
                self.total = self.weight.sum().detach()

        net, seen = with_fixed_weights(t, t.nn.Sequential(Renamed(2, 3))), []
        net[0].register_state_dict_pre_hook(lambda _, prefix, keep_vars: seen.append(prefix))
        net[0].register_state_dict_post_hook(lambda _, state, prefix, metadata: state.update(more=t.ones(1)))
        net.register_load_state_dict_pre_hook(lambda _, state, *rest: state.pop("more", None))
        net.register_load_state_dict_post_hook(lambda _, keys: keys.missing_keys.clear())
        saved = copy.deepcopy(net.state_dict())
        net.load_state_dict({"0.kernel": t.ones(2, 3), "0._extra_state": "old"})
        seen += [net[0].note, net[0].total]
        net.load_state_dict(saved)
        return seen, list(saved.items()), net[0].note, net[0].total

    assert_same_in_both(run)


def test_loading_by_assignment():
    def run(t):
        norm, weight = t.nn.BatchNorm1d(2), t.ones(2, dtype=t.float64)
        keys = norm.load_state_dict({"weight": weight, "other": weight}, strict=False, assign=True)
        shares = norm.weight.data_ptr() == weight.data_ptr()
        return keys.missing_keys, keys.unexpected_keys, shares, isinstance(norm.weight, t.nn.Parameter)

    agree(run)


def test_a_mismatch_in_a_later_child_changes_nothing():
    net = taper.nn.Sequential(taper.nn.BatchNorm1d(2), taper.nn.Linear(2, 2))
    state = {name: t + 1 for name, t in net.state_dict().items()} | {"1.bias": taper.ones(3)}
    with pytest.raises(taper.Error, match=r"'1\.bias' must hold data of shape \[2\]"):
        net.load_state_dict(state)
    assert net[0].weight.tolist() == [1, 1]


def test_containers_keep_their_class_and_their_iteration():
    def run(t):
        class Backwards(t.nn.Sequential):
            def __iter__(self):
                return reversed(list(super().__iter__()))

        net = Backwards(t.nn.ReLU(), t.nn.Sigmoid(), t.nn.Tanh())
        return net(data(t, 4)), net[:2](data(t, 4)), len(t.nn.Sequential().extend(net) + net)

    assert_same_in_both(run)


def test_a_hook_that_is_always_called():
    def run(t):
        layer, seen = t.nn.Linear(2, 2), []
        layer.register_forward_hook(lambda *_: seen.append("always"), always_call=True)
        layer.register_forward_hook(lambda *_: seen.append("on success"))
        layer(t.ones(2))
        with pytest.raises(RuntimeError):
            layer(t.ones(3))
        return seen

    agree(run)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_program_in_a_module_follows_changes_to_its_parts(compiled):
    program = load(torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.ReLU()), torch.ones(2))
    part = taper.compile(program) if compiled else taper.nn.Sequential(program)[0]
    linear, x = taper.nn.Linear(2, 3), taper.ones(2)
    setattr(part, "0", linear)
    setattr(part, "1", taper.nn.Tanh())
    assert part(x).allclose(linear(x).tanh()) and program(x).allclose(linear(x).tanh())
    assert part.float().cpu() is part and not part.eval().training


def test_an_optimizers_setstate_sees_a_loaded_state():
    def run(t):
        class Upgraded(t.optim.Optimizer):
            def __setstate__(self, state):
                super().__setstate__(state)
                self.param_groups[0].setdefault("added", 7)

        p = t.ones(2, dtype=t.float64, requires_grad=True)
        optimizer = Upgraded([p], {})
        optimizer.load_state_dict({"state": {0: {"sum": t.ones(2)}}, "param_groups": [{"params": [0]}]})
        return optimizer.param_groups[0]["added"], optimizer.state[p]["sum"]

    assert_same_in_both(run)


def schedulers_of(t):
    names = dict(vars(t.optim.lr_scheduler))

    class Warm(names["CosineAnnealingLR"]):
        def get_lr(self):
            return (
                [base * self._step_count / 9 for base in self.base_lrs]
                if self.last_epoch < 3
                else super().get_lr()
            )

    class Halved(names["CosineAnnealingWarmRestarts"]):
        def get_lr(self):
            return [rate / 2 + self.T_cur / self.T_i for rate in super().get_lr()]

    class Own(names["_LRScheduler"]):
        def get_lr(self):
            return [base / (self.last_epoch + 2) for base in self.base_lrs]

    class Gentle(names["ReduceLROnPlateau"]):
        def _reduce_lr(self, epoch):
            self.optimizer.param_groups[0]["lr"] -= self.factor / epoch
            self.patience += 1

    return names | {"Warm": Warm, "Halved": Halved, "Own": Own, "Gentle": Gentle}


@pytest.mark.parametrize(
    ("scheduler", "step"),
    [
        ("Warm(o, 9, 0.1)", ""),
        ("Halved(o, 2, 2)", ""),
        ("CosineAnnealingWarmRestarts(o, 2, 2)", "i * 0.7"),
        ("StepLR(o, 3)", "i * 2"),
        ("Gentle(o, patience=0)", "i"),
        ("SequentialLR(o, [Own(o), Warm(o, 9, 0.1), Halved(o, 2)], [2, 8])", ""),
        ("SequentialLR(o, [ChainedScheduler([ConstantLR(o), ExponentialLR(o, 0.9)]), Own(o)], [7])", ""),
        ("SequentialLR(o, [ConstantLR(o), OneCycleLR(o, 2.0, 12)], [3])", ""),
        ("ChainedScheduler([ExponentialLR(o, 0.9), CosineAnnealingLR(o, 5, 0.1)])", ""),
        *(
            (f"{kind}, last_epoch=StepLR(o, 1).last_epoch + 3)", "")
            for kind in ("ExponentialLR(o, 0.9", "StepLR(o, 2", "CosineAnnealingLR(o, 9", "LinearLR(o")
        ),
    ],
)
def test_schedulers(scheduler, step):
    def run(t):
        optimizer = t.optim.SGD([t.ones(1, requires_grad=True)], 1.0, 0.9)
        made, seen = eval(scheduler, schedulers_of(t) | {"o": optimizer}), []
        for i in range(12):
            seen.append([float(optimizer.param_groups[0][key]) for key in ("lr", "momentum")])
            eval(f"made.step({step})", {"made": made, "i": i})
            seen.append(float(made.get_last_lr()[0]))
        return seen

    assert_same_in_both(run, rtol=1e-9, atol=1e-12)


def test_a_sequence_of_schedulers_resumes_from_a_state_whose_parts_were_never_stepped():
    schedulers = taper.optim.lr_scheduler
    optimizer = taper.optim.SGD([taper.ones(1, requires_grad=True)], 1.0)
    parts = [schedulers.ConstantLR(optimizer, 0.5, 2), schedulers.StepLR(optimizer, 3, 0.5)]
    sequence = schedulers.SequentialLR(optimizer, parts, [2])
    optimizer.param_groups[0]["lr"] = 1.0
    sequence.load_state_dict({"last_epoch": 4, "_schedulers": [{"last_epoch": 0}] * 2})
    sequence.step()
    assert sequence.get_last_lr() == [0.5]


def test_a_datasets_overrides():
    def run(t):
        tools = t.utils.data

        class Batched(tools.TensorDataset):
            def __getitems__(self, indices):
                return [(self[i][0] * len(indices),) for i in indices]

        class Shifted(tools.Subset):
            def __getitem__(self, index):
                return super().__getitem__(index)[0] + 100

            def __getitems__(self, indices):
                return [self[i] for i in indices]

        batched = Batched(t.arange(5))
        datasets = batched, tools.Subset(batched, [3, 1]), Shifted(batched, [3, 1]), batched + batched
        return [list(tools.DataLoader(dataset, 3)) for dataset in datasets]

    assert_same_in_both(run)


def test_a_function_with_defaults_and_a_vjp():
    def run(t):
        class Scale(t.autograd.Function):
            @staticmethod
            def forward(x, factor=3.0):
                return x * factor

            @staticmethod
            def setup_context(context, inputs, output):
                _, context.factor = inputs

            @staticmethod
            def vjp(context, grad):
                return grad * -context.factor, None

        x = data(t, 3, grad=True)
        return t.autograd.grad((Scale.apply(x) + Scale.apply(x, factor=5.0)).sum(), x)

    assert_same_in_both(run)
