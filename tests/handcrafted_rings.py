"""Tiny models that hold the same ring of means, and whose audit verdicts are known by construction.

A prompt is a template's digit, a cue, a label and "+=", and its answer is the next label. Block 1's
MLP writes that answer on a plane at the label's token, and block 2 copies it to later tokens.
"""

from string import ascii_uppercase

import numpy as np
import pandas as pd
import torch

import tl_cyclic as tc
from tests.model_factories import WIDTH, is_bridge

RING_LAYER = 2
CUES = "!#$%&()*<>?@"
# The question that each circuit decides, and the correct verdict.
EXPECTED_VERDICTS = {
    "rotation": {"continuity": "continuum", "use": "used", "ownership": "owned"},
    "lookup": {"continuity": "separate states"},
    "unread": {"use": "unused"},
    "copied": {"ownership": "inherited"},
}

_BIAS = 8.0  # a constant coordinate, which dominates the norm so that RMSNorm is nearly linear
_GATE = 30.0  # the pre-activation from which SiLU is linear
_PROMPT_LENGTH = 6  # with BOS
_TEMPLATE_COUNT = 4


def build_ring_task(label_count):
    """Build a task whose column `cue` names the label in half of the prompts, else a neighbor."""
    labels = ascii_uppercase[:label_count]
    rows = []
    for template in range(_TEMPLATE_COUNT):
        for index, label in enumerate(labels):
            cue = CUES[(index + (-1, 0, 0, 1)[(index + template) % 4]) % label_count]
            answer = labels[(index + 1) % label_count]
            rows.append((f"{template}{cue}{label}+=", answer, template, index, 2, cue))
    columns = ["prompt", "answer", "template", "start", "start_char", "cue"]
    return tc.Task(pd.DataFrame(rows, columns=columns), cycle=tc.Cycle(list(labels), origin=0))


@torch.no_grad()
def write_ring_circuit(model, circuit, seed):
    """Overwrite a model from `build_zeroed_model` with `circuit`, and return its task.

    The seed draws the basis, the noise level and the number of labels. The circuits are:

    - "rotation": a linear map rotates the label's plane, and the unembedding reads the result.
    - "lookup": a saturating pair of neurons for each label writes the next label's point.
    - "unread": as "rotation", but the unembedding reads an orthogonal code for each label instead.
      That code reaches the last token with the ring for an odd seed, and else in the next block.
    - "copied": as "rotation", but the ring is in the cue's embedding instead of the label's.
    """
    rng = np.random.default_rng(seed)
    label_count = int(rng.integers(7, 13))
    noise = rng.uniform(0.01, 0.06)
    task = build_ring_task(label_count)
    basis = np.linalg.qr(rng.normal(size=(WIDTH, WIDTH))).Q
    (bias,), source, ring, code, spare = np.split(basis, [1, 3, 5, 17])
    code = code[:label_count]
    step = 2 * np.pi / label_count
    angles = step * (np.arange(label_count) + rng.uniform(-noise, noise, label_count))
    points = np.column_stack([np.cos(angles), np.sin(angles)])
    rotation = np.array([[np.cos(step), np.sin(step)], [-np.sin(step), np.cos(step)]])
    scale = _BIAS / np.sqrt(WIDTH)  # undoes RMSNorm

    def encode(characters):
        return model.tokenizer.encode("".join(characters), add_special_tokens=False)

    label_ids = encode(task.labels)
    token_count = len(model.W_E)
    embeddings = _BIAS * bias + 0.25 * rng.normal(size=(token_count, len(spare))) @ spare
    embeddings += noise / 2 * rng.normal(size=(token_count, 2)) @ ring
    embeddings[label_ids] = (
        _BIAS * bias + noise * rng.normal(size=(label_count, len(spare))) @ spare
    )
    embeddings[label_ids] += 0.2 * code
    embeddings[encode(CUES[:label_count]) if circuit == "copied" else label_ids] += points @ source

    gate, up, down = np.zeros((3, model.blocks[1].mlp.W_in.shape[1], WIDTH))
    if circuit == "lookup":
        # Neuron i minus neuron i + label_count ramps from 0 to 1 across the sector's boundary.
        width = (1 - np.cos(step / 2)) / 4
        for index, sign in enumerate((1, -1)):
            neurons = slice(index * label_count, (index + 1) * label_count)
            threshold = np.cos(step / 2) - sign * width / 2
            gate[neurons] = scale * _GATE / width * (points @ source - threshold / _BIAS * bias)
            up[neurons] = scale / _BIAS * bias
            down[neurons] = sign / _GATE * points @ rotation @ ring
    else:
        gate[:2] = scale * _GATE / _BIAS * bias
        up[:2] = scale * source
        down[:2] = rotation @ ring / _GATE

    unembedding = np.zeros((token_count, WIDTH))
    unembedding[label_ids] = np.roll(code, 1, axis=0) if circuit == "unread" else points @ ring
    is_code_late = circuit == "unread" and seed % 2 == 0
    copied_directions = {2: np.vstack([ring, code]), 3: code[:0]}
    if is_code_late:
        copied_directions = {2: ring, 3: code}
    for layer, directions in copied_directions.items():
        _write_copy_heads(model, layer, directions, scale * _PROMPT_LENGTH)
    mlp = model.blocks[1].mlp
    for parameter, values in (
        (model.W_E, embeddings),
        (mlp.W_gate, gate.T),
        (mlp.W_in, up.T),
        (mlp.W_out, down),
        (model.W_U, 20 * unembedding.T),
    ):
        parameter.copy_(torch.from_numpy(values))
    return task


def _write_copy_heads(model, layer, directions, gain):
    """Make heads 0 and 2, whose attention is uniform, add the mean of up to 16 `directions`."""
    attention = model.blocks[layer].attn
    padded = torch.zeros(16, WIDTH)
    padded[: len(directions)] = torch.from_numpy(directions)
    value_weights = attention.W_V if is_bridge(model) else attention._W_V
    value_weights.copy_(padded.reshape(2, 8, WIDTH).mT)
    attention.W_O[::2] = gain * padded.reshape(2, 8, WIDTH)


def audit_ring_circuit(model, circuit, seed):
    """Write `circuit`, and return the audit of the questions that it decides."""
    task = write_ring_circuit(model, circuit, seed)
    questions = list(EXPECTED_VERDICTS[circuit])
    covariates = "cue" if "ownership" in questions else None
    return tc.studies.audit_manifold(
        model, task, RING_LAYER, questions=questions, covariates=covariates, seed=seed
    )
