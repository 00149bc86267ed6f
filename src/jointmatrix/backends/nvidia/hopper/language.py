"""Hopper's additions to the IR, which its passes emit.

Each happens once for each sub-group that reaches it. TMA and `wgmma` reach shared memory through the
asynchronous proxy: they go on until something has waited for them. Their tiles have 8n rows of 16, 32, 64 or
128n bytes.

Order. An mbarrier is an element of a shared uint64 array. Its phase ends when it has had all its arrivals,
and all the bytes that they announced.
    cluster_barrier                 every sub-group of the cluster meets, and then sees the mbarriers that
                                    were set up. It orders no other access to memory
    mbarrier_init(barriers, index) [arrivals]       [copiers] of them are those after copies
    mbarrier_arrive(barriers, index) [expect_bytes]
                    [cluster]       at that mbarrier of each work-group, which must not have ended
                    [after_loads]   it first waits for this sub-group's loads from shared memory. Otherwise it
                                    can overtake them, and TMA can then overwrite what they have yet to read
    mbarrier_arrive_after_copies(barriers, index)   one arrival, once this sub-group's copies have landed.
                                    With [stores], some of them went through registers
    mbarrier_wait(barriers, index, parity)          until the current phase has the other parity; so at
                                    first, 1 passes and 0 waits
    fence_shared                    shows this sub-group's writes to shared memory to the asynchronous proxy
                 [everywhere]       also those to global memory
                 [after_wait]       the copies that this sub-group has waited for at an mbarrier
    take_turn(*arrays), pass_turn   a warpgroup waits until the one before it has passed the turn on; the
                                    arrays are those that it will read meanwhile
    set_registers [count, grow]     the whole warpgroup gives up or takes registers
    not_before(x)                   `x`. Nothing that is computed from it moves up out of a loop

Copies. The array is a parameter, and the corner has a coordinate for each of its axes. Bytes count at the
mbarrier.
    tma_load(tile, array, barriers, index, *corner)         with zeros outside the array
             [multicast]            the work-group of rank r fetches only the r-th band of rows, but sends it
                                    to the tile and the mbarrier of each work-group
    tma_store(array, tile, *corner)                 the work-group must not end while the tile is being read
    tma_load, tma_store [axes]      the array's axes in the order of the corner; the last is contiguous
                        [ragged]    the corner is (stop, ..., n + row - stop, col), for an array of n rows:
                                    those from `stop` on are outside it. The row must not be negative
                        [evict_first]               L2 evicts these bytes before any others
    tma_store_wait [pending]        all but this sub-group's last so many stores have read their tiles
                   [written]        and have reached global memory
    tma_load_pixels(tile, array, barriers, index, n, h, w, c, down, across) [box, left]
                                    `tma_load` in im2col mode, of the tile's panel from column `left`. Its
                                    rows walk from (n, h, w) across, down, and then through the images, and
                                    are read `down` and `across` from there. `box` has three (h, w) pairs of
                                    parameters: the walk's start, its overhang and its strides
    copy_rows, gather [by_producers]                by the warpgroup after the workers

Products, by a whole warpgroup. C and the result are the sub-group's band of 16 rows.
    wgmma(a, b, c, accumulate, top, *metadata) [row, depth]     A is the 64 × `depth` part of its tile from
                                    row `top`, or else a band in registers. With [copies], it reads copies
                                    of its registers, which are made just before it. Until a wait has
                                    finished it, the result may only go into another `wgmma`
    wgmma_wait(c, *arrays) [pending]                `c`, once all but the last so many products have ended;
                                    the arrays are those that the finished ones read
"""

WARPGROUP = 4  # sub-groups, starting at a multiple of four
WARP_M = 16  # the rows of a `wgmma` that one sub-group holds
WARPGROUP_M = WARPGROUP * WARP_M
BOX_SIDE = 256
