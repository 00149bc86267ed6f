"""Attention's backward pass, in a custom op that trains a model: `python examples/attention_backward.py`.

One kernel gives the queries' gradient, and another those of the keys and values. Both compute the scores
again, so nothing is summed by atomics, and every run gives the same bits.
"""

import math

import torch
import torch.nn.functional as F
from attention import attend_tile, tile_sides
from torch import Tensor

import jointmatrix as jm

# A work-group holds M rows of a gradient, and takes N of the other side at a time.
M, N = 128, 64
LOG2E = math.log2(math.e)


@jm.kernel(scope="work_group")
def forward(q, k, v, out, lse, scale, width: jm.Const, causal: jm.Const):
    """The arrays are (heads, length, width), but `lse`, the softmax's logarithm, is (heads, length)."""
    for head, row in jm.tiles(q.shape[:2], tile_sides(width)[:1]):
        result, logarithm = attend_tile(q[head], k[head], v[head], row, scale, width, causal)
        jm.store(out[head], (row, 0), result)
        jm.store(lse.T, (row, head), logarithm)


def product(a, rows, start):
    """`a` times the transpose of N rows."""
    b = jm.load(rows.T, (0, start), (a.shape[1], N), use="b")
    return jm.mad(a, b, jm.fill(0, (M, N), jm.float32))


def add_product(acc, a, rows, start):
    b = jm.load(rows, (start, 0), (N, acc.shape[1]), use="b")
    return jm.mad(jm.convert(a, rows.dtype, use="a"), b, acc)


@jm.kernel(scope="work_group")
def query_gradient(q, k, v, out, d_out, lse, delta, dq, scale, width: jm.Const, causal: jm.Const):
    """It also writes `delta`, each row's sum of `out * d_out`."""
    for head, row in jm.tiles(q.shape[:2], (M,)):
        queries, grads = (jm.load(x[head], (row, 0), (M, width), use="a") for x in (q, d_out))
        both = [jm.load(x[head], (row, 0), (M, width), dtype=jm.float32) for x in (out, d_out)]
        shift, logarithm = jm.reduce(both[0] * both[1], "sum", axis=1), jm.load(lse.T, (row, head), (M, 1))
        jm.store(delta.T, (row, head), shift)

        def seen(i):
            return min(row + i + 1, k.shape[1]) if causal else k.shape[1]

        acc = jm.fill(0, (M, width), jm.float32)
        for start in range(0, seen(M - 1), N):
            scores, d_weights = product(queries, k[head], start), product(grads, v[head], start)
            weights = jm.exp2(jm.fma(scores, scale * LOG2E, -logarithm))
            weights = jm.apply(lambda p, i, j: p if start + j < seen(i) else 0.0, weights, coords=True)
            acc = add_product(acc, weights * (d_weights - shift), k[head], start)
        jm.store(dq[head], (row, 0), acc * scale)


@jm.kernel(scope="work_group")
def key_value_gradients(q, k, v, d_out, lse, delta, dk, dv, scale, width: jm.Const, causal: jm.Const):
    """Here a row of the scores is a key. A query past the end reads as zeros, and so adds nothing."""
    for head, row in jm.tiles(k.shape[:2], (M,)):
        keys, values = (jm.load(x[head], (row, 0), (M, width), use="a") for x in (k, v))
        of_keys = of_values = jm.fill(0, (M, width), jm.float32)
        for start in range(row if causal else 0, q.shape[1], N):
            scores, d_weights = product(keys, q[head], start), product(values, d_out[head], start)
            weights = jm.exp2(jm.fma(scores, scale * LOG2E, -jm.load(lse, (head, start), (1, N))))
            if causal:
                weights = jm.apply(lambda p, i, j: p if row + i <= start + j else 0.0, weights, coords=True)
            d_scores = weights * (d_weights - jm.load(delta, (head, start), (1, N)))
            of_values = add_product(of_values, weights, d_out[head], start)
            of_keys = add_product(of_keys, d_scores, q[head], start)
        jm.store(dk[head], (row, 0), of_keys * scale)
        jm.store(dv[head], (row, 0), of_values)


def constants(q, causal):
    return q.shape[2] ** -0.5, 16 * jm.cdiv(q.shape[2], 16), causal


def results(q, k, v, causal):
    return q.new_empty(q.shape), q.new_empty(q.shape[:2], dtype=torch.float32)


def gradients(q, k, v, *_):
    return tuple(x.new_empty(x.shape) for x in (q, k, v))


@torch.library.custom_op("example::attention", mutates_args=())
def attention(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> tuple[Tensor, Tensor]:
    out, lse = results(q, k, v, causal)
    forward[jm.persistent](q, k, v, out, lse, *constants(q, causal))
    return out, lse


@torch.library.custom_op("example::attention_backward", mutates_args=())
def attention_backward(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, d_out: Tensor, causal: bool
) -> tuple[Tensor, Tensor, Tensor]:
    (dq, dk, dv), delta = gradients(q, k, v), torch.empty_like(lse)
    query_gradient[jm.persistent](q, k, v, out, d_out, lse, delta, dq, *constants(q, causal))
    key_value_gradients[jm.persistent](q, k, v, d_out, lse, delta, dk, dv, *constants(q, causal))
    return dq, dk, dv


def save(ctx, inputs, output):
    ctx.save_for_backward(*inputs[:3], *output)
    ctx.mark_non_differentiable(output[1])
    ctx.causal = inputs[3]


attention.register_fake(results)
attention_backward.register_fake(gradients)
attention.register_autograd(
    lambda ctx, d_out, _: (*attention_backward(*ctx.saved_tensors, d_out, ctx.causal), None),
    setup_context=save,
)


class Model(torch.nn.Module):
    """One head of causal attention, between an embedding and a classifier."""

    def __init__(self, vocabulary, length, width=64):
        super().__init__()
        self.tokens, self.places = torch.nn.Embedding(vocabulary, width), torch.nn.Embedding(length, width)
        self.qkv, self.head = torch.nn.Linear(width, 3 * width), torch.nn.Linear(width, vocabulary)

    def forward(self, tokens):
        q, k, v = self.qkv(self.tokens(tokens) + self.places.weight).bfloat16().chunk(3, -1)
        return self.head(attention(q, k, v, True)[0].float())


def check_gradients(device, causal):
    q, k, v, d_out = (torch.randn(2, 150, 64, device=device).bfloat16().requires_grad_() for _ in range(4))
    ours = torch.autograd.grad(attention(q, k, v, causal)[0], (q, k, v), d_out)
    exact = F.scaled_dot_product_attention(q.double(), k.double(), v.double(), is_causal=causal)
    theirs = torch.autograd.grad(exact, (q, k, v), d_out.double())
    torch.testing.assert_close(ours, theirs, atol=2e-2, rtol=2e-2)
    return max((x - y).abs().max() for x, y in zip(ours, theirs))


def main(backend="inductor"):
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    print(f"Gradients on {device}: within {check_gradients(device, causal=True):.1e} of PyTorch")

    # To name the token before each one, the model must learn where to attend.
    model = Model(vocabulary=16, length=24).to(device)
    compiled = torch.compile(model, fullgraph=True, backend=backend)
    optimizer, losses = torch.optim.Adam(model.parameters(), 0.01), []
    for _ in range(60):
        tokens = torch.randint(16, (32, 24), device=device)
        loss = F.cross_entropy(compiled(tokens)[:, 1:].mT, tokens[:, :-1])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    print(f"In 60 steps under torch.compile, the loss fell from {losses[0]:.2f} to {losses[-1]:.2f}")
    assert losses[-1] < losses[0] / 10


if __name__ == "__main__":
    main()
