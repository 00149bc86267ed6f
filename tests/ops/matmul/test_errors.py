"""Bad calls name their values, and leave the output as it was."""

import numpy as np
import pytest
import torch

import jointmatrix as jm

A, B = np.ones((4, 6), np.float32), np.ones((6, 5), np.float32)
BYTES = {"a": A.astype(np.int8), "b": B.astype(np.int8)}
TABLE = np.zeros(4)


def writes(x):
    TABLE[0] = x
    return x


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"b": B[:3]}, ValueError, r"\(4, 6\) and \(3, 5\).*6 columns.*3 rows"),
        ({"a": np.ones((2, 4, 6)), "b": np.ones((3, 6, 5))}, ValueError, "batch axes"),
        ({"a": np.array(1.0)}, ValueError, "at least one axis"),
        ({"a": A[:3]}, ValueError, r"out has shape \(4, 5\).*\(3, 5\)"),
        ({"c": np.ones(4)}, ValueError, r"c has shape \(4,\)"),
        ({"c": 2.0}, TypeError, "c must be .* not float"),
        ({"a": A.tolist()}, TypeError, "a must be .* not list"),
        ({"a": A.astype(np.int8)}, TypeError, "int8 by float32"),
        ({"a": A.astype(complex)}, TypeError, "complex128"),
        ({"a": A.astype(">f4")}, TypeError, "byte order"),
        ({"a": np.ma.masked_less(A, 0)}, TypeError, "mask"),
        ({"a": torch.ones(4, 6).to_sparse()}, TypeError, "dense"),
        ({"a": torch.nested.as_nested_tensor(torch.ones(2, 4, 6), layout=torch.jagged)}, TypeError, "jagged"),
        ({"a": torch.ones(4, 6, device="meta")}, jm.DeviceError, "meta"),
        ({"alpha": "2"}, TypeError, "alpha"),
        ({"op": "xor"}, ValueError, "'xor'"),
        ({"precision": "high"}, ValueError, "'high'"),
        ({"epilogue": np.ones(3)}, TypeError, "epilogue must be a function"),
        ({"saturate": True}, ValueError, "8-bit"),
        ({**BYTES, "saturate": True, "alpha": 0.5}, ValueError, "float alpha"),
        ({**BYTES, "saturate": True, "alpha": 2**60}, ValueError, "int64"),
        ({**BYTES, "on_a": lambda x: x * 0.5}, TypeError, "stays int8"),
        ({"out_dtype": jm.float16}, TypeError, "out holds float32.*float16"),
        ({"epilogue": torch.relu}, TypeError, "epilogue must be a Python function.*not relu"),
        ({"epilogue": torch.nn.ReLU()}, TypeError, "a Python function.*is a ReLU"),
        ({"epilogue": np.tanh}, TypeError, "a Python function.*tanh|is NumPy's"),
        ({"out": torch.ones(4, 5, requires_grad=True)}, TypeError, "no_grad"),
        ({"epilogue": 3}, TypeError, "must be a function"),
        ({"epilogue": lambda x, row: x}, TypeError, r"\(x, row\).*2 coordinates"),
        ({"epilogue": lambda x: (x, x)}, jm.CompileError, "one number"),
        ({"epilogue": lambda x: x & 1}, jm.CompileError, r"(?s)bitcast.*lambda x: x & 1"),
        ({"on_b": writes}, jm.CompileError, r"(?s)must not write.*TABLE\[0\] = x"),
        ({"epilogue": lambda x: x + jm.group_id(0)}, jm.CompileError, "must not call jm.group_id"),
        ({"on_a": lambda x: x * jm.group_count(1)}, jm.CompileError, "must not call jm.group_count"),
        ({"on_b": lambda x: x if jm.subgroup_id() else 0}, jm.CompileError, "must not call jm.subgroup_id"),
        ({"out_dtype": float}, TypeError, "use numpy.float64"),
    ],
)
def test_bad_arguments(changes, error, message):
    out = np.full((4, 5), 7, np.float32)
    with pytest.raises(error, match=message):
        jm.matmul(**{"a": A, "b": B, "out": out} | changes)
    assert (out == 7).all()


def test_a_read_only_out_is_refused_even_after_a_writable_one():
    out = jm.matmul(A, B, out=np.empty((4, 5), np.float32))
    out.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        jm.matmul(2 * A, B, out=out)
    assert (out == 6).all()


def test_autograd_learns_that_out_has_changed():
    out = torch.ones(4, 5)
    loss = (torch.ones(4, 5, requires_grad=True) * out).sum()
    jm.matmul(A, B, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with torch.inference_mode():
        assert (jm.matmul(A, B, out=torch.ones(4, 5)) == 6).all()


def test_an_out_whose_elements_share_memory_is_refused():
    with pytest.raises(ValueError, match="share memory"):
        jm.matmul(A, B, out=torch.zeros(5).expand(4, 5))


@pytest.mark.gpu
def test_mixed_devices_are_refused():
    a, b = jm.to_device(A, "cuda"), jm.to_device(B, "cuda")
    for call in lambda: jm.matmul(a, B), lambda: jm.matmul(a, b, epilogue=lambda x: x + TABLE[0]):
        with pytest.raises(ValueError, match=r"on cuda:0 and .* on cpu"):
            call()
    with jm.emulate("sm_90"), pytest.raises(ValueError, match="CPU arrays"):
        jm.matmul(a, b)


def test_a_repeated_call_is_still_checked():
    a, b = torch.ones(4, 6), torch.ones(6, 5, requires_grad=True)
    with torch.no_grad():
        assert [jm.matmul(a * scale, b)[0, 0] for scale in (1, 2)] == [6, 12]
    assert jm.matmul(a, b).requires_grad
    with pytest.raises(TypeError, match="clone"):
        jm.matmul(a._neg_view(), b.detach())


@pytest.mark.parametrize("epilogue", [None, lambda x: x + 1])
def test_only_a_boolean_becomes_a_bit(epilogue):
    x = np.ones((8, 8), np.float32)
    with pytest.raises(TypeError, match="only a boolean becomes a bit, but the result is float32"):
        jm.matmul(x, x, epilogue=epilogue, out_dtype=jm.bit)
