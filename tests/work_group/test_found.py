"""One small kernel for each kind of fault that the passes have had."""

import numpy as np
import pytest
from support import BACKENDS, arranged, assert_same, poisoned, ptxas, whole_numbers

import jointmatrix as jm

work_group = jm.kernel(scope="work_group")


def halves(rng, *shape, reach=2):
    return arranged(whole_numbers(rng, shape, np.float16, reach), "row-major")


def checked(kernel, *args, target="sm_90", grid=1):
    with jm.emulate(target, check=True):
        kernel[grid](*args)


def test_warpgroups_that_take_turns_meet_at_no_barrier_within_one(rng):
    @work_group
    def chained(q, k, out):
        a = jm.load(k, (0, 0), (32, 32), use="a")
        a = jm.mad(a, jm.load(q, (0, 0), (32, 128), use="b"), jm.fill(0, (32, 128), jm.float16))
        a = jm.convert(a, use="b").T  # it goes through shared memory
        acc = jm.fill(0, (128, 32), jm.float32)
        for at in range(0, k.shape[0], 32):
            low = jm.mad(a, jm.load(k.T, (0, at), (32, 32), use="b"), jm.fill(0, (128, 32), jm.float32))
            acc = jm.mad(jm.convert(low, k.dtype, use="a"), jm.load(k, (at, 0), (32, 32), use="b"), acc)
        jm.store(out, (0, 0), acc)

    q, k, out = halves(rng, 32, 128, reach=1), halves(rng, 96, 32, reach=1), poisoned((128, 32), np.float32)
    checked(chained, q, k, out)
    assert_same(out, (k[:32] @ q).T.astype(int) @ k.T.astype(int) @ k.astype(int))


@pytest.mark.parametrize("stages", [1, 2])
@pytest.mark.parametrize("read_again", [False, True])
def test_a_delayed_product_keeps_a_tile_that_others_use_too(rng, stages, read_again):
    @jm.kernel(scope="work_group", stages=stages)
    def twice(x, w, out):
        a, acc = jm.load(x, (0, 0), (64, 32), use="a"), jm.fill(0, (64, 32), jm.float32)
        other = acc
        for at in range(0, w.shape[0], 32):
            b = jm.load(w, (at, 0), (32, 32), use="b")
            low = jm.mad(a, b, jm.fill(0, (64, 32), jm.float32))
            acc = jm.mad(jm.convert(low, w.dtype, use="a"), b, acc)
            if read_again:
                other = other + jm.convert(jm.reduce(b, "max", 0), jm.float32, use="accumulator")
        jm.store(out, (0, 0), acc + other)

    x, w, out = halves(rng, 64, 32), halves(rng, 128, 32), poisoned((64, 32), np.float32)
    checked(twice, x, w, out)
    assert_same(out, sum(x.astype(int) @ b @ b + read_again * b.max(0) for b in np.split(w.astype(int), 4)))


@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
def test_one_work_group_may_sum_its_tiles_in_memory(rng, target):
    @work_group
    def sum_tiles(x, out):
        for row, col in jm.tiles(x.shape, (64, 64)):
            total = jm.load(out, (0, 0), (64, 64)) + jm.load(x, (row, col), (64, 64))
            jm.store(out.T, (0, 0), total.T)
            jm.store(out, (1, 0), jm.fill(1, (1, 64), x.dtype))

    x, out = halves(rng, 192, 64), arranged(np.zeros((64, 64), np.float16), "row-major")
    checked(sum_tiles, x, out, target=target)
    assert_same(out, np.where(np.arange(64)[:, None] == 1, 1, sum(np.split(x.astype(int), 3))))


def test_the_padding_of_parts_does_not_outgrow_a_box_of_tma(rng):
    @work_group
    def tall(x, w, out, copy):
        b = jm.load(w.T, (0, 0), (16, 256), use="b")
        jm.store(copy, (0, 0), b + 1)  # twelve parts of 32 columns
        a = jm.load(x, (0, 0), (192, 16), use="a")
        jm.store(out, (0, 0), jm.mad(a, b, jm.fill(0, (192, 256), jm.float32)))

    x, w, out = halves(rng, 192, 16), halves(rng, 256, 16), poisoned((192, 256), np.float32)
    checked(tall, x, w, out, copy := poisoned(w.T.shape, w.dtype))
    assert_same(copy, w.T + 1)
    assert_same(out, x.astype(int) @ w.T.astype(int))


@work_group
def too_many_registers(x, w, out):
    acc = jm.load(out, (0, 0), (256, 128))
    low = jm.mad(jm.load(x, (0, 0), (256, 64), use="a"), jm.load(w, (0, 0), (64, 128), use="b"), acc)
    low = jm.convert(low - jm.reduce(low, "max", 1), x.dtype, use="a")
    jm.store(out, (0, 0), jm.mad(low, jm.load(w, (0, 0), (128, 128), use="b"), acc))


@work_group
def addend_computed_beside_a_product(x, w, out):
    first = second = jm.fill(0, (64, 32), jm.float32)
    for k in range(0, x.shape[1], 16):
        a = jm.load(x, (0, k), (64, 16), use="a")
        first = jm.mad(a, jm.load(w, (k, 0), (16, 32), use="b"), first)
        second = jm.mad(a, jm.load(w, (k, 32), (16, 32), use="b"), second + jm.load(out, (0, k), (64, 1)))
    jm.store(out, (0, 0), first * second)


@work_group
def product_read_within_its_turn(x, w, out):
    a, acc = jm.load(x, (0, 0), (64, 16), use="a"), jm.load(out, (0, 0), (64, 64))
    for k in range(0, x.shape[1], 64):
        low = jm.mad(a, jm.load(w, (0, k), (16, 64), use="b"), jm.fill(0, (64, 64), jm.float32))
        acc = jm.mad(jm.convert(low.T, x.dtype, use="a"), jm.load(w, (k, 0), (64, 64), use="b"), acc)
    jm.store(out, (0, 0), acc)


@pytest.mark.parametrize(
    "kernel", [too_many_registers, addend_computed_beside_a_product, product_read_within_its_turn]
)
@pytest.mark.filterwarnings("ignore::jointmatrix.PerformanceWarning")
def test_ptxas_keeps_products_asynchronous(rng, kernel):
    x, out = halves(rng, 256, 128), poisoned((256, 128), np.float32)
    assert "C75" not in ptxas(kernel.compile(x, x, out, target="sm_90").asm)


def test_small_unaligned_operands_need_none_of_hoppers_instructions(rng):
    @work_group
    def small(x, out):
        a, b = jm.load(x, (0, 0), (64, 16), use="a"), jm.load(x, (0, 0), (16, 16), use="b")
        jm.store(out, (0, 0), jm.mad(a, b, jm.fill(0, (64, 16), jm.float32)))

    x, out = arranged(halves(rng, 64, 16), "misaligned"), poisoned((64, 16), np.float32, "misaligned")
    assert "mma.sync" in small.compile(x, out, target="sm_90").asm


@pytest.mark.parametrize("on", ["checker", pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("scales_in_loop", [False, True])
def test_no_wgmma_in_a_loop_reads_registers_from_before_it(rng, on, scales_in_loop):
    @work_group
    def scaled(q, k, out):
        a, acc = jm.load(q, (0, 0), (64, 64), use="a"), jm.fill(0, (64, 64), jm.float32)
        a = a if scales_in_loop else 2 * a
        for at in range(0, k.shape[0], 64):
            b = jm.load(k.T, (0, at), (64, 64), use="b")
            low = jm.mad(2 * a if scales_in_loop else a, b, jm.fill(0, (64, 64), jm.float32))
            acc = jm.mad(jm.convert(low, k.dtype, use="a"), jm.load(k, (at, 0), (64, 64), use="b"), acc) + 1
        jm.store(out, (0, 0), acc)

    q, k, out = halves(rng, 64, 64), halves(rng, 192, 64), poisoned((64, 64), np.float32)
    BACKENDS[on].run(scaled, 1, q, k, out)
    assert_same(out, 2 * q.astype(int) @ k.T.astype(int) @ k.astype(int) + 3)
    asm = scaled.compile(q, k, out, target="sm_90").asm
    from_registers = [line for line in asm.splitlines() if "wgmma.mma_async" in line and "}, {" in line]
    assert (len(from_registers), asm.count("vote.sync")) == ((2, 1) if scales_in_loop else (1, 0))


def test_sums_that_exceed_the_registers_at_launch_assemble(rng):
    @work_group
    def tall(x, w, out):
        acc = jm.fill(0, (192, 256), jm.float32)
        for k in range(0, x.shape[1], 32):
            a, b = jm.load(x, (0, k), (192, 32), use="a"), jm.load(w, (k, 0), (32, 256), use="b")
            acc = jm.mad(a, b, acc)
        jm.store(out, (0, 0), acc)

    args = halves(rng, 192, 64), halves(rng, 64, 256), poisoned((192, 256), np.float32)
    assert "C75" not in ptxas(tall.compile(*args, target="sm_90").asm)


def test_two_products_of_one_packed_tile_load_it_once():
    @jm.kernel(scope="work_group")
    def twice(x, y, out):
        b, zeros = jm.load(y.T, (0, 0), (256, 64), use="b"), jm.fill(0, (64, 64), jm.int32)
        first, second = [jm.mad(jm.load(x, (i, 0), (64, 256), use="a"), b, zeros, op="and") for i in (0, 64)]
        jm.store(out, (0, 0), first - second)

    x, y = (jm.Packed(np.zeros((rows, 32), np.uint8), jm.bit, (rows, 256)) for rows in (128, 64))
    assert twice.compile(x, y, np.zeros((64, 64), np.int32), target="sm_90").ir.count("tma_load(") == 3


@pytest.mark.parametrize(("is_last", "fences"), [(True, 1), (False, 0)])
def test_a_slot_is_not_released_while_loads_from_it_are_pending(is_last, fences):
    """On the card, the arrival overtook them, and TMA overwrote the row."""

    @jm.kernel(scope="work_group")
    def scaled(x, w, scales, out):
        acc = jm.fill(0, (128, 64), jm.float32)
        for k in range(0, x.shape[1], 64):
            a, b = jm.load(x, (0, k), (128, 64), use="a"), jm.load(w, (k, 0), (64, 64), use="b")
            first = None if is_last else jm.load(scales, (k, 0), (1, 64))
            acc = jm.mad(a, b, acc) * (jm.load(scales, (k, 0), (1, 64)) if is_last else first)
        jm.store(out, (0, 0), acc)

    x, out = np.zeros((128, 128), np.float16), np.zeros((128, 128), np.float32)
    compiled = scaled.compile(x, x.copy(), out.copy(), out, target="sm_90")
    assert {load.path for load in compiled.report.loads} == {"TMA"}
    assert compiled.ir.count("after_loads=True") == fences
    assert compiled.asm.count("fence.proxy.async") == compiled.ir.count("fence_shared(") + fences


def test_a_lone_warpgroup_that_reduces_its_products_leaves_room_for_a_second_work_group():
    @jm.kernel(scope="work_group")
    def peaks(x, w, out):
        a = jm.load(x, (0, 0), (64, 64), use="a")
        for col in range(0, w.shape[1], 128):
            acc = jm.mad(a, jm.load(w, (0, col), (64, 128), use="b"), jm.fill(0, (64, 128), jm.float32))
            jm.store(out, (0, col // 128), jm.reduce(acc, "max", axis=1))

    x = np.zeros((64, 1024), np.float16)
    report = peaks.compile(x, x.copy(), np.zeros((64, 8), np.float32), target="sm_90").report
    assert report.shared_bytes <= 113 << 10 and report.stages >= 3
    assert report.registers in (None, 128)  # with fewer, its consumers would wait for more for ever
