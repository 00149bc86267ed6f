"""`jointmatrix matmul`."""

from __future__ import annotations

import io
from contextlib import nullcontext
from enum import StrEnum
from pathlib import Path
from tokenize import TokenError
from typing import Annotated, Any

import numpy as np
import typer

from jointmatrix.arrays.view import HOST
from jointmatrix.cli import files, terminal
from jointmatrix.cli.options import Device, Json
from jointmatrix.dtypes import BY_NAME, DType, as_dtype, bfloat16, find_dtype, float8_e5m2
from jointmatrix.isa.targets import TARGETS
from jointmatrix.ops.common.types import PRECISIONS
from jointmatrix.ops.matmul import api
from jointmatrix.runtime.array import to_device
from jointmatrix.runtime.device import emulate as emulating

Numbers = np.ndarray[Any, Any]
_HEADER_BYTES = 4096


class Float(StrEnum):
    float16 = "float16"
    bfloat16 = "bfloat16"
    float32 = "float32"
    float64 = "float64"


# The types that A and B may be converted to.
Input = StrEnum("Input", [*Float.__members__, *(x.name for x in BY_NAME.values() if x.is_float8)])  # type: ignore[misc]


def matmul(
    a: Annotated[Path, typer.Argument(help="An .npy file: a matrix, a batch of them, or a vector.")],
    b: Annotated[Path, typer.Argument(help="The same.")],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", dir_okay=False, help="An .npy file; else the product is printed."),
    ] = None,
    emulate: Annotated[
        str | None,
        typer.Option(
            metavar="TARGET",
            help=f"Give, on the CPU, the bits of a card, such as H100, or of one of {', '.join(TARGETS)}.",
        ),
    ] = None,
    device: Device = "auto",
    dtype: Annotated[Input | None, typer.Option("--type", help="Convert A and B to this first.")] = None,
    out_dtype: Annotated[Float | None, typer.Option("--out-type", help="The product's type.")] = None,
    precision: Annotated[
        str | None,
        typer.Option(help=f"{' or '.join(filter(None, PRECISIONS))}: let float32 use tensor cores."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Multiply two arrays, on a GPU, on the CPU, or with a chip's exact bits."""
    if emulate is not None and device not in ("auto", HOST):
        raise typer.BadParameter(f"--emulate runs on the CPU; leave out --device {device}")
    with terminal.reporting_errors():
        if output:
            files.suffix(output, ".npy")
            files.refuse_input(output, (a, b))
            files.check_writable(output)
        with nullcontext() if emulate is None else emulating(emulate):
            operands = [_read(path, as_dtype(dtype.value) if dtype else None) for path in (a, b)]
            _check_types(*operands)
            device = HOST if emulate else terminal.choose_device(device)
            with terminal.progress_bars() as bars:
                task = bars.add_task(
                    f"Multiplying as {emulate} does" if emulate else "Multiplying", total=None
                )
                x, y = (to_device(operand, device) for operand in operands)
                result = api.matmul(x, y, precision=precision, out_dtype=out_dtype and out_dtype.value)
                product = to_device(result, HOST)
                bars.update(task, total=1, completed=1)
            name = product.dtype.name
            if product.dtype == bfloat16.numpy:  # .npy has no name for it, and float32 holds it exactly
                product = product.astype(np.float32)
        if output:
            with files.replacing(output) as file:
                files.write_npy(file, product)
            terminal.say(f"Wrote {output}: {product.dtype} of shape {product.shape}.")
        if as_json:
            facts = {"shape": product.shape, "dtype": name, "device": device, "emulated": emulate}
            terminal.show_json(facts | ({"output": str(output)} if output else {"values": _values(product)}))
        elif not output:
            terminal.show_text(np.array2string(product, floatmode="unique"))
            if product.size > np.get_printoptions()["threshold"]:
                terminal.say(
                    f"This is a summary of shape {product.shape}; -o FILE.npy or --json gives it all."
                )


def _e5m2(path: Path) -> Numbers | None:
    """`numpy.save` calls this type "<f1", and then cannot read it."""
    if not path.is_file():
        return None
    with path.open("rb") as file:
        start = file.read(_HEADER_BYTES)
    if not start.startswith(b"\x93NUMPY\x01\x00") or not start.startswith(b"{'descr': '<f1'", 10):
        return None
    try:
        header = io.BytesIO(start[8:].replace(b"<f1", b"|u1", 1))
        shape, is_fortran, _ = np.lib.format.read_array_header_1_0(header)
        return np.asarray(
            np.memmap(path, float8_e5m2.numpy, "r", 8 + header.tell(), shape, "F" if is_fortran else "C")
        )
    except (ValueError, TypeError, OverflowError, SyntaxError, TokenError) as error:
        raise ValueError(f"{path} is not a whole .npy file of float8_e5m2 ({error})") from None


def _read(path: Path, dtype: DType | None) -> Numbers:
    array = _e5m2(path)
    array = files.map_npy(path) if array is None else array
    if array.dtype == "V2":  # what numpy.save makes of bfloat16
        if dtype is not bfloat16:
            raise TypeError(f"{path} holds 16-bit values of no named type; for bfloat16, add --type bfloat16")
        return array.view(bfloat16.numpy)
    if array.dtype == "V1":  # and of 8-bit floats
        if not (dtype and dtype.is_float8):
            raise TypeError(
                f"{path} holds 8-bit values of no named type; name it, as in --type float8_e4m3fn"
            )
        return array.view(dtype.numpy)
    stored = find_dtype(array.dtype.newbyteorder("="))
    if stored is None:
        raise TypeError(f"{path} holds {array.dtype}; save integers or floats of up to 64 bits")
    with np.errstate(over="ignore", invalid="ignore"):
        converted = array.astype((dtype or stored).numpy, copy=False)
    if dtype and (lost := ~np.isfinite(converted) & (converted != array) & ~np.isnan(array)).any():
        place = [int(i) for i in np.unravel_index(lost.argmax(), lost.shape)]
        raise ValueError(
            f"{path} has {array[*place]} at {place}, too large for {dtype}; choose a wider --type"
        )
    return converted


def _check_types(x: Numbers, y: Numbers) -> None:
    if (x.dtype.kind in "iu") != (y.dtype.kind in "iu") or "b" in (x.dtype.kind, y.dtype.kind):
        raise TypeError(
            f"A is {x.dtype} and B is {y.dtype}, but both must be floats or integers; add --type float64"
        )


def _values(product: Numbers) -> Any:
    """JSON has no numbers for infinity and NaN, so they are the strings that JavaScript and Python read."""
    values = product.astype(object)
    for name in "Infinity", "-Infinity":
        values[product == float(name)] = name
    values[product != product] = "NaN"
    return values.tolist()
