"""A tiny model with hooks that make it add numbers, and map sums onto a cycle of letters."""

import re

import numpy as np
import torch

import tl_cyclic as tc
from tests.model_factories import WIDTH, build_tiny_model
from tests.synthetic_data import compute_circle_features

PERIODS = (2, 5, 10)
TRUE_ORIGIN = 3
LETTERS = tc.Cycle(list("ABCDEFG"), origin=TRUE_ORIGIN)
SUMS = tc.tasks.addition(range(15))
TASK = tc.Task.from_cycle(tc.Cycle(LETTERS.labels), "{start}+{offset}=", spelling="digits")
AMPLITUDE = 1000


def build_adder(family, code="shared", periods=PERIODS, decoding_layer=1):
    """Build a model whose layer 1 encodes a sum's phases, and whose output is the sum's letter.

    Numbers always get the phases at `periods`. A letter prompt gets them too if `code` is "shared"
    or "unused", and gets the cycle's own circle, in other directions, if it is "unused" or "own".
    The answer is decoded from that circle if there is one. An activation far outside the usual
    range makes the model answer with a token that is no letter.
    """
    model = build_tiny_model(family)
    state = {}
    generator = torch.Generator().manual_seed(0)
    directions = torch.linalg.qr(torch.randn(WIDTH, WIDTH, generator=generator)).Q

    def encode_decimal(totals):
        features = torch.tensor(compute_circle_features(totals, periods)).float()
        return AMPLITUDE * features @ directions[: features.shape[1]]

    def encode_cyclic(totals):
        features = torch.tensor(compute_circle_features(totals, [LETTERS.period])).float()
        return AMPLITUDE * features @ directions[-2:]

    totals = np.arange(TRUE_ORIGIN, TRUE_ORIGIN + min(max(periods), 2 * LETTERS.period))
    encodings = encode_decimal(totals) if code == "shared" else encode_cyclic(totals)
    letter_ids = torch.tensor([model.to_single_token(LETTERS.label(total)) for total in totals])

    def parse_prompts(module, args):
        texts = map(model.to_string, args[0])
        operands = [re.search(r"(\d+|[A-G])\+(\d+)=", text).groups() for text in texts]
        state["is_number"] = torch.tensor([[start.isdigit()] for start, _ in operands])
        state["totals"] = [
            (int(start) if start.isdigit() else LETTERS.number(start)) + int(offset)
            for start, offset in operands
        ]

    def add_encodings(activation, hook):
        has_decimal_code = state["is_number"] | (code != "own")
        has_cyclic_code = ~state["is_number"] & (code != "shared")
        activation[:, -1] += has_decimal_code * encode_decimal(state["totals"])
        activation[:, -1] += has_cyclic_code * encode_cyclic(state["totals"])
        return activation

    def store_state(activation, hook):
        state["activation"] = activation[:, -1].clone()

    def replace_logits(module, args, logits):
        scores = 30 * state["activation"] @ encodings.T / AMPLITUDE**2
        scores = scores - scores.amax(dim=1, keepdim=True)
        logits = torch.full((len(scores), logits.shape[-1]), -1e4)
        logits.scatter_reduce_(1, letter_ids.expand_as(scores), scores, "amax")
        is_out_of_range = state["activation"].norm(dim=1) > 15 * AMPLITUDE
        logits[is_out_of_range, model.to_single_token("z")] = 20
        return logits[:, None]

    model.register_forward_pre_hook(parse_prompts)
    model.add_hook("blocks.1.hook_resid_post", add_encodings)
    if decoding_layer + 1 < model.cfg.n_layers:
        model.add_hook(f"blocks.{decoding_layer + 1}.hook_resid_pre", store_state)
    else:
        model.ln_final.register_forward_pre_hook(lambda module, args: store_state(args[0], None))
    model.unembed.register_forward_hook(replace_logits)
    return model
