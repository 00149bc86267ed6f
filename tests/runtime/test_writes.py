"""Autograd learns of the tensors that a kernel changes."""

import pytest
import torch

import jointmatrix as jm


@jm.kernel
def assign(scale, source, target):
    target[0, 0] = scale * source[0, 0]


@jm.kernel
def store(scale, source, target):
    jm.store(target, (0, 0), scale * jm.load(source, (0, 0), (8, 8)))


@jm.kernel
def add(scale, source, target):
    jm.atomic_add(target[0], 0, scale * source[0, 0])


@pytest.mark.parametrize("kernel", [assign, store, add])
@pytest.mark.parametrize("alias", [lambda y: y, lambda y: y.detach().T])
def test_a_backward_pass_that_needs_an_overwritten_tensor_raises(kernel, alias):
    y = torch.ones(2, 2, requires_grad=True).exp()
    kernel[1](2, torch.ones(2, 2), alias(y))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_a_tensor_that_is_only_read_keeps_its_gradient():
    x = torch.zeros(2, 2, requires_grad=True)
    y = x.exp()
    assign[1](2, y, torch.ones(2, 2))
    assign[0](2, torch.ones(2, 2), y)
    y.sum().backward()
    assert x.grad.tolist() == [[1, 1], [1, 1]]


def test_a_tensor_of_inference_mode_can_be_written():
    with torch.inference_mode():
        out = torch.zeros(1, 1)
        assign[1](2, torch.ones(1, 1), out)
    assert out.item() == 2
