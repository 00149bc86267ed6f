"""The kernels of examples/ for rows, experts and attention, beside PyTorch. It needs PyTorch with CUDA.

python benchmarks/gallery.py [long_rows] [experts] [ragged] [backward] [atomics]
"""

import sys
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from gpu import check
from timing import compare, device_seconds, report
from torch.nn.attention import SDPBackend, sdpa_kernel
from work_group import normal, timed

import jointmatrix as jm

sys.path.append(str(Path(__file__).parent.parent / "examples"))

import attention_backward
import ragged_attention
import rows
from experts import grouped

HALF = torch.bfloat16


def timed_bytes(work, peer_name, size, ours, peer):
    report(work, peer_name, size, compare(ours, peer, device_seconds), ("GB/s", 1e9))


def long_rows():
    for count, width in (8192, 4096), (8192, 5120), (2048, 32768):
        (x, out), weight = normal(2, count, width), normal(1, width)
        kept = torch.empty_like(x)
        rows.dropout[count](torch.ones_like(x), kept, 0.5, 1, width)
        for kernel, arguments, peer in [
            (
                rows.rms_norm,
                (weight, out, 1e-6),
                lambda x: F.rms_norm(x, [width], weight[0].to(x.dtype), 1e-6),
            ),
            (rows.softmax, (out,), lambda x: x.softmax(1)),
            (rows.dropout, (out, 0.5, 1), lambda x: x * kept if x.dtype != HALF else F.dropout(x)),
        ]:
            ours = partial(kernel[count], x, *arguments, width)
            ours()
            check(out, peer(x.double()), HALF)
            timed_bytes(
                f"{kernel.__name__}, {count}x{width}", "PyTorch", 2 * x.nbytes, ours, partial(peer, x)
            )


def experts():
    counts = [1500, 300, 2100, 777, 1023, 64, 1428, 1000]
    ends, order = (
        torch.tensor([0, *counts], device="cuda").cumsum(0).int(),
        torch.randperm(8192, device="cuda"),
    )
    x, w, out, offsets = normal(8192, 4096), normal(8, 4096, 4096), normal(8192, 4096), ends[1:].clone()
    for work, tokens, gather in [
        ("8 uneven experts", None, lambda: x),
        ("8 uneven experts, gathered rows", order[:, None], lambda: x.index_select(0, order)),
    ]:
        ours = partial(grouped[jm.persistent], x, w, ends, out, tokens)
        ours()
        check(out, torch.cat([a.double() @ b.double().T for a, b in zip(gather().split(counts), w)]), HALF)
        peer_name = "gather, " * (tokens is not None) + "_grouped_mm"
        timed(work, peer_name, 2 * x.numel() * 4096, ours, lambda: torch._grouped_mm(gather(), w.mT, offsets))


def ragged():
    """The peer takes the sequences one by one."""
    lengths = [4096, 300, 2500, 1111, 3777, 64, 2048, 2488]
    ends, (q, k, v, out) = (
        torch.tensor([0, *lengths], device="cuda").cumsum(0),
        normal(4, sum(lengths), 16, 128),
    )
    kernel = ragged_attention.attend_ragged[jm.persistent]
    ours = partial(kernel, q, k, v, out, ends, max(lengths), 128**-0.5, 128, True)
    ours()
    check(out[:, :1], ragged_attention.reference(q[:, :1], k[:, :1], v[:, :1], ends.tolist(), True), HALF)
    sequences = [*zip(*(x.transpose(0, 1)[None].split(lengths, 2) for x in (q, k, v)))]

    def peer():
        return [F.scaled_dot_product_attention(*x, is_causal=True) for x in sequences]

    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        timed("causal attention, 8 lengths", "cuDNN", 2 * 16 * 128 * sum(n * n for n in lengths), ours, peer)


def backward():
    """Five products count, though ours does seven."""
    for causal in False, True:
        *inputs, d_out = (normal(64, 4096, 128).requires_grad_() for _ in range(4))

        def gradients(out, of=inputs, grad=d_out):
            return partial(torch.autograd.grad, out, of, grad, retain_graph=True)

        ours = gradients(attention_backward.attention(*inputs, causal)[0])
        last = [x[-1:].detach().double().requires_grad_() for x in inputs]
        exact = gradients(
            F.scaled_dot_product_attention(*last, is_causal=causal), last, d_out[-1:].double()
        )()
        for result, expected in zip(ours(), exact):
            check(result[-1:], expected, HALF)
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            batch = [x.detach()[None].requires_grad_() for x in inputs]
            peer = gradients(F.scaled_dot_product_attention(*batch, is_causal=causal), batch, d_out[None])
            work = "attention's backward pass" + ", causal" * causal
            timed(work, "cuDNN", 10 * d_out.numel() * 4096 / (1 + causal), ours, peer)


@jm.kernel(scope="work_group")
def column_sums(x, sums):
    row, col = jm.group_id(1), 1024 * jm.group_id(0)
    jm.atomic_add(sums, (0, col), jm.load(x, (row, col), (1, 1024)))


def atomics():
    x, sums = torch.randn(256, 4096, device="cuda"), torch.zeros(1, 4096, device="cuda")
    ours, zeros = partial(column_sums[4, 256], x, sums), torch.zeros(256, device="cuda", dtype=torch.int64)
    ours()
    check(sums, x.double().sum(0), torch.float32)
    timed_bytes(
        "float32 atomic column sums", "index_add_", x.nbytes, ours, lambda: sums.index_add_(0, zeros, x)
    )


if __name__ == "__main__":
    torch.manual_seed(0)
    print(torch.cuda.get_device_name(), "with PyTorch", torch.__version__)
    parts = {x.__name__: x for x in (long_rows, experts, ragged, backward, atomics)}
    for part in sys.argv[1:] or parts:
        parts[part]()
