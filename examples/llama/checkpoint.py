"""Reads a Llama model as Hugging Face stores it, and refuses what the kernels would get wrong."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import ml_dtypes  # noqa: F401  (It teaches NumPy the bfloat16 that safetensors asks for.)
import numpy as np
from huggingface_hub import snapshot_download
from safetensors import safe_open
from tokenizers import Tokenizer

#: Settings that would change the results, with the one value of each that the kernels compute.
ONLY = {
    "hidden_act": "silu",
    "partial_rotary_factor": 1,
    "rope_interleaved": False,
    "quantization_config": None,
}


class BadInput(Exception):
    """The model or the prompt cannot be used, for the reason given."""


@dataclass(frozen=True)
class Config:
    vocabulary: int
    hidden: int
    intermediate: int
    layers: int
    heads: int
    kv_heads: int
    dim: int
    context: int
    epsilon: float
    #: The radians by which each pair of a head's features turns from one token to the next.
    frequencies: np.ndarray
    tied: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    stop_tokens: tuple[int, ...] = ()


def find(model: str) -> Path:
    """The model's folder. A name on Hugging Face is downloaded, once."""
    if Path(model).expanduser().is_dir():
        return Path(model).expanduser()
    try:
        # A model that is refused costs no download of its weights.
        read_config(Path(snapshot_download(model, allow_patterns="config.json")))
        files = ["generation_config.json", "tokenizer.json", "model*.safetensors*"]
        return Path(snapshot_download(model, allow_patterns=files))
    except (OSError, ValueError) as error:
        raise BadInput(f"{model} is no folder, and cannot be downloaded: {error}") from None


def read_config(folder: Path) -> Config:
    with _reading(folder / "config.json") as path:
        found = _json(path)
        # Transformers 5 moved rope_theta and rope_scaling into rope_parameters.
        rope = found | found.get("rope_parameters", {}) | found.get("rope_scaling", {})
    if found.get("model_type") != "llama":
        raise BadInput(f"the model's type is {found.get('model_type')!r}, and this runs 'llama'")
    for key, only in ONLY.items():
        if rope.get(key, only) != only:
            raise BadInput(f"config.json has {key} = {rope[key]!r}, which is not supported")
    heads = _number(found, "num_attention_heads")
    kv_heads = _number(found, "num_key_value_heads", heads)
    dim = _number(found, "head_dim", _number(found, "hidden_size") // heads)
    if heads % kv_heads or dim % 2 or dim > 256:
        raise BadInput(
            f"config.json has {heads} heads of size {dim} over {kv_heads} key heads; they must "
            "divide evenly, and the size must be even and at most 256"
        )
    generation = folder / "generation_config.json"
    stop = (found | (_json(generation) if generation.exists() else {})).get("eos_token_id")
    return Config(
        vocabulary=_number(found, "vocab_size"),
        hidden=_number(found, "hidden_size"),
        intermediate=_number(found, "intermediate_size"),
        layers=_number(found, "num_hidden_layers"),
        heads=heads,
        kv_heads=kv_heads,
        dim=dim,
        context=_number(found, "max_position_embeddings", 2048),
        epsilon=_number(found, "rms_norm_eps", 1e-6, float),
        frequencies=_frequencies(rope, dim),
        tied=bool(found.get("tie_word_embeddings")),
        attention_bias=bool(found.get("attention_bias")),
        mlp_bias=bool(found.get("mlp_bias")),
        stop_tokens=tuple(stop) if isinstance(stop, list) else (stop,),
    )


def _frequencies(rope: dict, dim: int) -> np.ndarray:
    plain = _number(rope, "rope_theta", 10000, float) ** -(np.arange(0, dim, 2) / dim)
    match kind := rope.get("rope_type", rope.get("type", "default")):
        case "default" | "dynamic":  # The second differs only past the model's context.
            return plain
        case "linear":
            return plain / _number(rope, "factor", kind=float)
        case "llama3":  # Pairs that turn little over the original context are slowed.
            keys = "factor", "low_freq_factor", "high_freq_factor"
            factor, low, high = (_number(rope, key, kind=float) for key in keys)
            turns = plain * _number(rope, "original_max_position_embeddings") / (2 * math.pi)
            return plain * np.interp(turns, [low, high], [1 / factor, 1])
    raise BadInput(f"rope scaling {kind!r} is not supported; linear, dynamic and llama3 are")


def read_tokenizer(folder: Path):
    with _reading(folder / "tokenizer.json") as path:
        plain = json.loads(path.read_bytes()) | {"padding": None, "truncation": None}
        tokenizer = Tokenizer.from_str(json.dumps(plain))
        # tokenizers 1.0 added this step. GPU images with transformers still hold 0.23.
        return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


class Weights:
    """The tensors in one safetensors file, or in the shards that an index lists."""

    def __init__(self, folder: Path) -> None:
        names, self.files, self.used = {"model.safetensors"}, {}, set()
        if (index := folder / "model.safetensors.index.json").exists():
            with _reading(index):
                names = set(_json(index)["weight_map"].values())
        for name in names:
            with _reading(folder / name) as path:
                file = safe_open(path, "numpy")
            self.files |= dict.fromkeys(file.keys(), file)

    def read(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        if name not in self.files:
            raise BadInput(f"the weights lack {name}, which config.json calls for")
        stored = self.files[name].get_slice(name)
        self.used.add(name)
        if stored.get_dtype() not in ("BF16", "F16", "F32") or tuple(stored.get_shape()) != shape:
            raise BadInput(
                f"{name} is {stored.get_dtype()} {stored.get_shape()}, and should be BF16, F16 or "
                f"F32 {list(shape)}"
            )
        values = self.files[name].get_tensor(name).astype(np.float32)
        if not np.abs(values).max() <= np.finfo(np.float16).max:
            raise BadInput(f"{name} holds NaN, or a value too large for float16")
        return values

    def check_all_used(self) -> None:
        """Only copies may be left over: of tied embeddings, and of the rotary frequencies."""
        for name in sorted(self.files.keys() - self.used):
            if not name.endswith(("lm_head.weight", "inv_freq")):
                raise BadInput(f"the weights hold {name}, which config.json has no place for")


@contextmanager
def _reading(path: Path) -> Iterator[Path]:
    if not path.is_file():
        raise BadInput(f"there is no {path}")
    try:
        yield path
    except BadInput:
        raise
    except Exception as error:  # tokenizers raises nothing narrower.
        raise BadInput(f"cannot read {path}: {error}") from None


def _json(path: Path) -> dict:
    """The file's settings, without those that are null."""
    with _reading(path):
        return {k: v for k, v in json.loads(path.read_bytes()).items() if v is not None}


def _number(settings: dict, key: str, default=None, kind: type = int):
    value = settings.get(key, default)
    if type(value) not in (int, kind) or not 0 < value < math.inf:
        raise BadInput(f"config.json needs a positive {kind.__name__} for {key}, not {value!r}")
    return kind(value)
