"""The FLOPs of a step, and the time that it would take if the chips reached their published peaks."""

import math
from dataclasses import dataclass
from statistics import fmean

import jax.numpy as jnp

from maxqwen.config.architecture import GDN
from maxqwen.distributed.chips import Chip
from maxqwen.distributed.mesh import batch_shards
from maxqwen.model import Model
from maxqwen.plan.layout import RunLayout
from maxqwen.train.memory import expert_parameters, parameter_count, weights_used
from maxqwen.train.workload import Workload


@dataclass(frozen=True)
class Phase:
    """One part of a step, at the chips' peak speed."""

    flops: float  # over all chips
    seconds: float
    bound: str  # "compute", "memory" or "links"


def active_parameters(model: Model) -> int:
    """The parameters that one token uses, counting the whole embedding as model names do."""
    moe = model.architecture.moe
    idle = expert_parameters(model) * (moe.experts - moe.top_k) // moe.experts if moe else 0
    return parameter_count(model) - idle


def forward_flops(model: Model, context: float) -> float:
    """The FLOPs of a token that attends to `context` others. The delta rule counts as three products."""
    shape = model.architecture
    gdn = shape.gdn
    looked_up = 0 if shape.tied_embeddings else shape.vocab_size * shape.hidden_size
    recurrent = 6 * gdn.value_heads * gdn.key_size * gdn.value_size if gdn else 0
    attention = 4 * shape.attention.heads * shape.attention.head_size * context
    mixing = sum(recurrent if kind == GDN else attention for kind in shape.layer_types)
    return 2 * (active_parameters(model) - looked_up) + mixing


def episode_turns(workload: Workload) -> float:
    """The mean turns of an episode whose replies all reach their limit, and stay in the prompts that follow them."""
    needs = workload.sampler
    assert needs
    room = max(0, needs.capacity.max_prompt_tokens - needs.prompt_tokens)
    most = 1 + room // needs.capacity.max_new_tokens
    limits, weights = zip(*needs.turns, strict=True)
    return fmean([min(most, limit) for limit in limits], weights)


def assumptions(workload: Workload) -> list[str]:
    """What the roofline takes for granted, as clauses."""
    peaks = "every chip runs at its vendor's published peak, and arithmetic, memory and links overlap perfectly"
    free = "phases take turns; loading, compiling, grading, evaluation, checkpoints and latency cost nothing"
    if not workload.sampler:
        return [peaks, "every row is one full sequence, and tokens spread evenly over the experts", free]
    turns = f"an episode has {episode_turns(workload):.3g} turn(s): as many as its environment and the prompts allow"
    return [
        peaks,
        *([turns] if any(limit > 1 for limit, _ in workload.sampler.turns) else []),
        "every completion runs to rollout.max_new_tokens, and tokens spread evenly over the experts",
        "a decode step reads its live caches; links carry only the trainer's weights, its gradients and the sync",
        free,
        f"prompts average {workload.sampler.prompt_tokens:.0f} tokens",
    ]


def step_phases(layout: RunLayout, chip: Chip) -> dict[str, Phase]:
    """The phases of a step, in order: training and, if the workload samples, the rollout before and the sync after."""
    workload = layout.workload
    trainer, sampler = layout.meshes
    training, sampling = layout.resident
    size = jnp.dtype(layout.model.execution.dtype).itemsize
    needs = workload.sampler
    # A workload counts the first turn. These are the tokens that the others add to an episode, and to a step.
    later = (episode_turns(workload) - 1) * needs.capacity.max_new_tokens if needs else 0
    all_later = later * needs.completions if needs else 0
    tokens, length = workload.step_tokens(layout.shares_prompts)
    tokens += all_later
    length += later
    per_token = forward_flops(layout.model, length / 2)

    def phase(chips: int, flops: float, memory: float, links: float) -> Phase:
        seconds = {
            "compute": flops / chips / chip.flops,
            "memory": memory / chip.hbm_bandwidth,
            "links": links / chip.link_bandwidth,
        }
        bound = max(seconds, key=seconds.__getitem__)
        return Phase(flops, seconds[bound], bound)

    passes = math.ceil(tokens / (layout.pass_tokens * batch_shards(trainer) * trainer.shape["context"]))
    # Forward and backward, which is twice the work; the forward pass again if it is recomputed; the reference's.
    forwards = workload.updates_per_step * (4 if workload.passes.remat == "full" else 3)
    forwards += workload.has_reference
    used = weights_used(layout.model, trainer) * size
    gathered = max(0, used - training["frozen"] - training["weights"] * size / 4)
    # An update reads the gradient, and reads and writes the weights and both moments.
    trainer_bytes = passes * forwards * used + workload.updates_per_step * 7 * training["weights"]
    train = phase(trainer.size, forwards * tokens * per_token, trainer_bytes, passes * forwards * gathered)
    if not needs:
        return {"train": train}
    sampled = workload.step_tokens(shares_prompts=True)[0] + all_later
    replies = needs.capacity.max_new_tokens + later
    sizes = layout.engine
    waves = math.ceil(needs.completions / (sizes.slots * batch_shards(sampler)))
    mean_pages = (needs.prompt_tokens + replies / 2) / sizes.page_size
    caches = sizes.slots * (sizes.state_bytes + mean_pages * sizes.page_bytes)
    decode_bytes = waves * replies * (_weights_read(layout) * size + caches)
    arriving = max(0, sampling["engine"] - workload.shares_devices * training["weights"] * size / 4)
    phases = {"rollout": phase(sampler.size, sampled * per_token, decode_bytes, 0)}
    if teacher := workload.teacher_shapes(layout.model):
        read = weights_used(teacher, trainer) * size
        flops = tokens * forward_flops(teacher, length / 2)
        phases["teacher"] = phase(trainer.size, flops, passes * read, passes * max(0, read - training["teacher"]))
    return phases | {
        "train": train,
        "sync": phase(trainer.size, 0, training["weights"] + sampling["engine"], arriving),
    }


def _weights_read(layout: RunLayout) -> float:
    """In one decode step, which skips the experts that no token chose."""
    moe = layout.model.architecture.moe
    sampler = layout.meshes.sampler
    tokens = layout.engine.slots * sampler.shape["expert"]
    return weights_used(layout.model, sampler, 1 - (1 - moe.top_k / moe.experts) ** tokens if moe else 0)
