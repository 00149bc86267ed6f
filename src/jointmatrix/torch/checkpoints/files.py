"""A checkpoint's tensors and its quantisation settings."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from torch import Tensor

_SETTINGS = "quantization_config", "compression_config"
_OWN_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}  # of AutoGPTQ and AutoAWQ


def _json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not JSON: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a JSON object, not a {type(content).__name__}")
    return content


def read_settings(folder: Path) -> dict[str, Any] | None:
    """None if the folder names no scheme. config.json comes first, and may lack what the other file has."""
    settings: dict[str, Any] = {}
    for name, method in _OWN_FILES.items():
        if (folder / name).is_file():
            settings = {"quant_method": method} | _json(folder / name)
    config = _json(folder / "config.json") if (folder / "config.json").is_file() else {}
    for part in config.get("text_config"), config:
        for name in _SETTINGS if isinstance(part, dict) else ():
            if not isinstance(found := part.get(name) or {}, dict):  # type: ignore[union-attr]
                raise ValueError(f"{folder / 'config.json'} has a {name} that is no JSON object")
            settings |= found
    return settings or None


def read_tensors(folder: Path) -> dict[str, Tensor]:
    """They are mapped from their files, not read."""
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    tensors: dict[str, Tensor] = {}
    for path in _shards(folder):
        try:
            found = load_file(path)
        except SafetensorError as error:
            raise ValueError(f"{path} is damaged{_cut_off(path)}: {error}") from None
        if twice := found.keys() & tensors.keys():
            raise ValueError(f"{path} has {min(twice)}, and so does another file; keep one checkpoint there")
        tensors |= found
    return tensors


def _shards(folder: Path) -> list[Path]:
    if (folder / "model.safetensors").is_file():
        return [folder / "model.safetensors"]
    if not (index := folder / "model.safetensors.index.json").is_file():
        if not (paths := sorted(folder.glob("[!.]*.safetensors"))):
            raise FileNotFoundError(f"{folder} has no .safetensors file")
        return paths
    places = _json(index).get("weight_map")
    if not isinstance(places, dict) or not all(isinstance(name, str) for name in places.values()):
        raise ValueError(f"{index} has no weight_map of tensors to files")
    for key, name in places.items():
        if Path(name).name != name or not (folder / name).is_file():
            raise ValueError(f"{index} puts {key} in {name}, which is no file of that folder")
    return [folder / name for name in sorted({*places.values()})]


def _cut_off(path: Path) -> str:
    """Names the first tensor that ends past the end of the file, if the header tells."""
    size = path.stat().st_size
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        try:
            header = json.loads(file.read(min(length, size, 10**8)))
            ends = [(x["data_offsets"][1], key, x["shape"]) for key, x in header.items() if key[:2] != "__"]
            _, key, shape = min(entry for entry in ends if 8 + length + entry[0] > size)
            return f", or truncated within {key} of shape {tuple(shape)}"
        except (ValueError, LookupError, TypeError, AttributeError):
            return " or truncated"
