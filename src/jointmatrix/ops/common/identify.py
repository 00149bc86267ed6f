"""The cheapest key of a call, from which a repeated one finds its plan without taking any `View`."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from jointmatrix.arrays.libraries import LIBRARIES
from jointmatrix.operands.packed import Packed
from jointmatrix.operands.quantized import Quantized
from jointmatrix.operands.sparse import Sparse
from jointmatrix.runtime.device import host_device

_STORED = {Packed, Quantized, Sparse}


def identify(a: Any, b: Any, c: Any, *options: Any) -> tuple[Hashable, list[int]]:
    """A key if the arrays are of one library, or else None; and their addresses. `c` may be None."""
    library = LIBRARIES.get(type(a))
    if library is None or LIBRARIES.get(type(b)) is not library:
        return _identify_stored(a, b, c, options) if _STORED & {type(a), type(b)} else (None, [])
    found = library.identify_both(a, b, options, host_device())
    if c is None:
        return found
    key, addresses = found
    c_address, c_key = library.identify(c) if LIBRARIES.get(type(c)) is library else (0, None)
    return key and c_key and (key, c_key), [*addresses, c_address]


def _identify_stored(a: Any, b: Any, c: Any, options: Any) -> tuple[Hashable, list[int]]:
    """For a `Packed`, `Sparse` or `Quantized`. Its metadata, scales and zeros follow its own address."""
    (x, a_form), (y, b_form) = (z._stored() if type(z) in _STORED else (z, None) for z in (a, b))
    key, found = identify(x, y, c, options, a_form, b_form)
    library, addresses = LIBRARIES.get(type(x)), []
    for z, address in zip((a, b), found):
        addresses.append(address)
        data = z._data if type(z) is Quantized else z
        if type(data) is Sparse:
            addresses.append(data._metadata.address)
        for array in (z._scales, z._zeros) if data is not z and key else ():
            if array is not None:
                is_alike = library and LIBRARIES.get(type(array)) is library
                address, part = library.identify(array) if library and is_alike else (0, None)
                key = key and part and (key, part)
                addresses.append(address)
    return key, addresses + found[2:]
