"""A whole model's gradients in either library, and the distance between them."""

from oracle import loss_of, to_torch


def gradients(library, model, inputs):
    named = dict(model.requires_grad_().named_parameters())
    found = library.autograd.grad(loss_of(library, model(*inputs)), list(named.values()), allow_unused=True)
    return {name: to_torch(grad) for name, grad in zip(named, found) if grad is not None}


def worst_error(actual, expected):
    """Relative to each parameter's gradient, or to the largest where that one is only rounding."""
    assert actual.keys() == expected.keys()
    floor = 1e-4 * max(grad.abs().max() for grad in expected.values())
    return max(
        (((actual[name] - want).norm() / (want.norm() + floor * want.numel() ** 0.5)).item(), name)
        for name, want in expected.items()
    )
