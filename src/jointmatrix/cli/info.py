"""`jointmatrix info`."""

from __future__ import annotations

import platform
from collections.abc import Iterator
from contextlib import suppress
from importlib import metadata
from typing import Any

from jointmatrix.backends import devices
from jointmatrix.cli import terminal
from jointmatrix.cli.options import Json
from jointmatrix.errors import DeviceError
from jointmatrix.isa.targets import TARGETS

_PACKAGES = "jointmatrix", "numpy", "ml_dtypes", "llvmlite", "cuda-bindings", "torch"
_NO_GPU = (
    "No GPU is usable, but everything also runs on the CPU. `jm.emulate(TARGET)` and "
    "`jointmatrix matmul --emulate TARGET` give a GPU's exact bits there."
)


def info(as_json: Json = False) -> None:
    """Show the devices, targets, versions and cache of this machine."""
    with terminal.reporting_errors():
        found = [_cpu(), *_gpus("cuda"), *_gpus("hip")]
        facts = {
            "devices": found,
            "advice": None if any("error" not in gpu for gpu in found[1:]) else _NO_GPU,
            "targets": [*TARGETS],
            "versions": _versions(),
            "cache": _cache(),
        }
        terminal.show_json(facts) if as_json else _show(**facts)  # type: ignore[arg-type]


def _cpu() -> dict[str, Any]:
    from jointmatrix.backends.cpu import isa, thread_count

    chosen = isa.selected()
    try:
        isa.require(chosen)
    except DeviceError as error:
        return {"device": "cpu", "error": str(error)}
    name = f"{chosen.architecture} with {chosen.name}"
    return {"device": "cpu", "name": name, "target": "cpu", "processors": thread_count()}


def _gpus(kind: str) -> Iterator[dict[str, Any]]:
    try:
        count = devices.count(kind)
    except DeviceError as error:
        yield {"device": kind, "error": str(error)}
        return
    for device in (f"{kind}:{index}" for index in range(count)):
        try:
            gpu = devices.gpu(device)
        except DeviceError as error:
            yield {"device": device, "error": str(error)}
        else:
            yield {
                "device": device,
                "name": gpu.name,
                "target": gpu.target.name,
                "processors": gpu.processors,
            }


def _versions() -> dict[str, str]:
    from jointmatrix.backends.llvm.codegen import binding

    versions = {}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    llvm = ".".join(map(str, binding().llvm_version_info))
    return versions | {"LLVM": llvm, "Python": platform.python_version()}


def _cache() -> dict[str, Any]:
    from jointmatrix.backends.llvm.cache import folder

    sizes = []
    for path in folder().glob("*"):
        with suppress(OSError):  # another process may have just renamed it
            sizes.append(path.stat().st_size)
    return {"folder": str(folder()), "files": len(sizes), "bytes": sum(sizes)}


def _show(
    devices: list[dict[str, Any]],
    advice: str | None,
    targets: list[str],
    versions: dict[str, str],
    cache: dict[str, Any],
) -> None:
    def describe(device: dict[str, Any]) -> str:
        if "error" in device:
            return f"Not usable: {device['error']}."
        unit = "threads" if device["device"] == "cpu" else "processors"
        return f"{device['name']}; target {device['target']}; {unit}: {device['processors']}"

    terminal.show_facts(
        {
            **{device["device"]: describe(device) for device in devices},
            "Targets": ", ".join(targets),
            "Versions": ", ".join(f"{name} {version}" for name, version in versions.items()),
            "Cache": f"{cache['folder']}: {cache['files']:,} files, {cache['bytes'] / 2**20:,.1f} MiB",
        }
    )
    if advice:
        terminal.show(f"\n{advice}")
