"""Finds the main loops in AMD assembly."""

import re
from collections import defaultdict

PRODUCT = re.compile(r"v_s?(mfma|wmma)")


def _blocks(asm):
    """Each basic block's mnemonics, and the blocks that follow it."""
    blocks, edges, labels, jumps = [[]], defaultdict(set), {}, []
    for label, mnemonic, target in re.findall(
        r"^(?:(\.LBB\w+):|\t([a-z]\w+)(?:.*?(\.LBB\w+))?)", asm, re.MULTILINE
    ):
        here = len(blocks) - 1
        blocks[here] += [mnemonic] * bool(mnemonic)
        jumps += [(here, target)] * bool(target)  # a long jump adds its target to the program counter
        if label or re.match("s_(c?branch|setpc|endpgm)", mnemonic):
            edges[here] |= set() if re.match("s_(branch|setpc|endpgm)", mnemonic) else {here + 1}
            labels[label] = here + 1
            blocks.append([])
    for block, target in jumps:
        edges[block].add(labels[target])
    return blocks, edges


def _reached(edges, start, within):
    found, todo = set(), [start]
    while todo:
        new = edges[todo.pop()] & within - found
        found |= new
        todo += new
    return found


def main_loops(asm):
    """The mnemonics of each innermost loop that has a matrix instruction."""
    blocks, edges = _blocks(asm)
    live = {0} | _reached(edges, 0, {*range(len(blocks))})

    def loops(within):
        reach = {block: _reached(edges, block, within) for block in within}
        multiplying = (x for x in within if x in reach[x] and any(map(PRODUCT.match, blocks[x])))
        for loop in {frozenset(y for y in reach[x] if x in reach[y]) for x in multiplying}:
            headers = {y for x in live - loop for y in edges[x] & loop}
            yield from [*loops(loop - headers)] or [[x for block in sorted(loop) for x in blocks[block]]]

    return [*loops(live)]
