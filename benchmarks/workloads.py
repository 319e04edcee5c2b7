"""The configuration, models and prompts that the suites share."""

import random
from copy import deepcopy
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version

import torch
import transformer_lens
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import tl_cyclic as tc
from tl_cyclic.cli.options import GPT2
from tl_cyclic.models import Model, load_model

from .baselines import LENS, TRANSFORMERS, Baseline, LensBaseline, TransformersBaseline

# TransformerLens 3 has HookedTransformer. Later versions are benchmarked with the bridge.
IS_HOOKED = int(version("transformer-lens").split(".")[0]) < 4
_LLAMA = {"model_type": "llama", "num_key_value_heads": 8, "vocab_size": 128_256}
# The configs of models with random weights and GPT-2's tokenizer, which need no gated files.
SHAPES = {
    "llama-8b-shape": _LLAMA
    | {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32},
    "llama-1b-shape": _LLAMA
    | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16},
    # The blocks of Qwen3.5-0.8B, in which three of every four mixers are gated delta rules.
    "hybrid-shape": {
        "model_type": "qwen3_5_text",
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 4,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "linear_num_value_heads": 16,
        "vocab_size": 50_257,
        "tie_word_embeddings": True,
    },
}
_MIN_TOLERANCE_EPSILONS = 16


@dataclass(frozen=True)
class BenchmarkConfig:
    """The command-line options that the suites read."""

    is_full: bool
    is_check: bool
    model_name: str | None
    device: str
    dtype: str
    tokenizer_name: str = GPT2
    has_lens_baselines: bool = True

    @property
    def is_gpu(self) -> bool:
        return self.device != "cpu"

    @property
    def repeats(self) -> int:
        """The default number of timed runs."""
        return self.select(3, 3, check=1)

    def get_model(self, default: str = GPT2) -> Model:
        """Return the cached model that `--model` names, or else `default`."""
        name = self.model_name or default
        if name in SHAPES:
            return _build_random_model(name, self.device, self.dtype, self.tokenizer_name)[0]
        return _load_model(name, self.device, self.dtype)

    def get_module(self, default: str = GPT2) -> nn.Module:
        """Return the transformers model, with sdpa, that has the weights of `get_model`."""
        name = self.model_name or default
        if name in SHAPES:
            return _build_random_model(name, self.device, self.dtype, self.tokenizer_name)[1]
        return _load_module(name, self.device, self.dtype)

    def get_baselines(
        self, default: str = GPT2, *, has_common_prefix: bool = True
    ) -> dict[str, Baseline | dict[str, Baseline]]:
        """Return TransformerLens, and transformers with and without a cached common prefix."""
        model = self.get_model(default)
        module = self.get_module(default)
        variants: dict[str, Baseline] = {"sdpa": TransformersBaseline(model, module)}
        if has_common_prefix:
            variants["cached prefix"] = TransformersBaseline(model, module, caches_prefix=True)
        elif not self.is_gpu:
            variants["small batches"] = TransformersBaseline(model, module, batch_size=16)
        lens = {LENS: LensBaseline(model)} if self.has_lens_baselines else {}
        return {TRANSFORMERS: variants, **lens}

    def select[Value](self, quick: Value, full: Value, check: Value | None = None) -> Value:
        """Return the value for the current mode. `check` defaults to `quick`."""
        if self.is_check and check is not None:
            return check
        return full if self.is_full else quick

    def get_tolerance(self, float32_tolerance: float) -> float:
        """Return the tolerance of a model's output: at least 16 machine epsilons of its dtype.

        Two correct implementations round in different orders, and the differences accumulate
        over the layers. In bfloat16, a 32-layer model's middle layer differs by about 4 epsilons.
        """
        epsilon = torch.finfo(getattr(torch, self.dtype)).eps
        return max(float32_tolerance, _MIN_TOLERANCE_EPSILONS * epsilon)


@cache
def _load_model(name: str, device: str, dtype: str) -> Model:
    if not IS_HOOKED:
        return load_model(name, device=device, dtype=dtype).eval()
    load = transformer_lens.HookedTransformer.from_pretrained_no_processing
    return load("gpt2" if name == GPT2 else name, device=device, dtype=dtype)


@cache
def _load_module(name: str, device: str, dtype: str) -> nn.Module:
    module = AutoModelForCausalLM.from_pretrained(name, dtype=dtype, attn_implementation="sdpa")
    return module.to(device).requires_grad_(False)


@cache
def _build_random_model(
    name: str, device: str, dtype_name: str, tokenizer_name: str
) -> tuple[Model, nn.Module]:
    """Return a bridge with the dimensions `SHAPES[name]`, and an sdpa model on the same weights."""
    from transformer_lens.model_bridge.sources import build_bridge_from_module

    dtype = getattr(torch, dtype_name)
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_name, pad_token="<|endoftext|>")
    token_ids = dict.fromkeys(("bos_token_id", "eos_token_id"), tokenizer.eos_token_id)
    config = AutoConfig.for_model(**SHAPES[name], **token_ids, max_position_embeddings=8192)
    torch.manual_seed(0)
    with torch.device(device):
        module = AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation="eager")
    sdpa_module = copy_module(module.eval(), dtype)
    sdpa_module.set_attn_implementation("sdpa")
    options = {"hf_config": config, "tokenizer": tokenizer, "dtype": dtype, "device": device}
    return build_bridge_from_module(module, type(module).__name__, **options).eval(), sdpa_module


def copy_module(module: nn.Module, dtype: torch.dtype) -> nn.Module:
    """Return a frozen copy of `module` in `dtype`. Weights already in `dtype` share storage."""
    parameters = {
        id(parameter): nn.Parameter(parameter.data.to(dtype), requires_grad=False)
        for parameter in module.parameters()
    }
    return deepcopy(module, parameters)


def get_middle_layer(model: Model) -> int:
    return model.cfg.n_layers // 2


def make_month_task(*, few_shot: bool) -> tc.Task:
    """Build month addition with the prompts of nnsight's tutorial."""
    return tc.Task.from_cycle(
        tc.Cycle(tc.tasks.MONTHS.labels, origin=0),
        "Q: What is {offset} months after {start}?\nA:",
        offsets=range(1, 24),
        shots=[(0, 3), (9, 5)] if few_shot else 0,
    )


def make_addition_task(*, few_shot: bool, prompt_count: int = 900) -> tc.Task:
    return tc.tasks.addition(shots=2 if few_shot else 0).sample(prompt_count)


def fit_month_probe(model: Model) -> tc.FourierProbe:
    """Fit a probe for the total of two-shot month addition, at the middle layer."""
    task = make_month_task(few_shot=True)
    layer = get_middle_layer(model)
    activations = tc.record(model, task, layer)[layer]
    return tc.FourierProbe((10, 20, 50)).fit(activations, task.table["total"])


def get_label_token_ids(model: Model, task: tc.Task) -> list[int]:
    """Return the token ID of each label. Every label must be a single token."""
    return [model.to_single_token(text) for text in task.choices[0]]


def make_unrelated_texts(
    model: Model, text_count: int, min_words: int, max_words: int
) -> list[str]:
    """Sample texts of random words and a few numbers, which share no prefix except BOS."""
    rng = random.Random(0)
    tokens = model.tokenizer.batch_decode([[token_id] for token_id in range(20_000)])
    words = [
        token.strip()
        for token in tokens
        if token.startswith(" ") and token[1:].isalpha() and token.isascii()
    ]
    words += [str(number % 100) for number in range(len(words) // 10)]
    return [
        " ".join(rng.choices(words, k=rng.randint(min_words, max_words))) for _ in range(text_count)
    ]


def make_long_texts(model: Model, text_count: int, token_count: int) -> list[str]:
    """Sample unrelated texts of just under `token_count` tokens, or of the context length."""
    texts = make_unrelated_texts(model, text_count, token_count, token_count)
    max_length = min(token_count, model.cfg.n_ctx) - 2
    options = {"add_special_tokens": False, "truncation": True, "max_length": max_length}
    return model.tokenizer.batch_decode(model.tokenizer(texts, **options)["input_ids"])
