"""What transformers computes. A script for the peers' environment, which has torch and not maxqwen.

goldens FOLDER                  builds the tiny checkpoints, each with its inputs, logits and gradients
run MODEL IN.npz OUT.npz        logits of `tokens`, and with `new_tokens` the greedy continuation
adapters IN.npz OUT.npz DIR...  logits of `tokens` with each adapter, as AutoPeftModelForCausalLM loads it
vision IN.npz OUT.npz DIR...    the same on the class with the vision tower, by the code in docs/lora.md
dtypes OUT.json MODEL...        the dtypes of the weights that transformers loads by default
new_adapter MODEL DIR IN OUT    has PEFT make an adapter, and gives its logits
sft MODEL IN.npz OUT.npz        the loss at each AdamW step, on one packed row a step, a sequence at a time
"""

import json
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file

VOCAB, LENGTH = 96, 200
COMMON = {"vocab_size": VOCAB, "hidden_size": 16, "num_attention_heads": 4, "num_key_value_heads": 2}
HYBRID = COMMON | {
    "head_dim": 32,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 4,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 100.0,
        "partial_rotary_factor": 0.5,
        "mrope_section": [4, 2, 2],
        "mrope_interleaved": True,
    },
}
MOE = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8}
VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": 16}
VISION |= {"patch_size": 2, "num_position_embeddings": 4}
LLAMA3_ROPE = {"rope_type": "llama3", "rope_theta": 1e4, "factor": 8.0, "original_max_position_embeddings": 64}
LLAMA3_ROPE |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}


def hybrid(key_heads, value_heads, layer_types):
    kinds = [{"g": "linear_attention", "a": "full_attention"}[letter] for letter in layer_types]
    sizes = {"linear_num_key_heads": key_heads, "linear_num_value_heads": value_heads}
    return HYBRID | sizes | {"layer_types": kinds, "num_hidden_layers": len(kinds)}


def tiny_models():
    """The four Qwen3.5 models cover value/key head ratios 1 to 4, both prefixes and both ways to store experts."""
    t = transformers
    dense = {"intermediate_size": 24}
    return {
        "dense": t.Qwen3_5ForCausalLM(t.Qwen3_5TextConfig(**hybrid(4, 4, "gaga"), **dense, tie_word_embeddings=True)),
        "moe": t.Qwen3_5MoeForCausalLM(t.Qwen3_5MoeTextConfig(**hybrid(2, 4, "gaga"), **MOE)),
        "dense_vision": t.Qwen3_5ForConditionalGeneration(
            t.Qwen3_5Config(text_config=hybrid(1, 3, "ggga") | dense, vision_config=VISION)
        ),
        "moe_vision": t.Qwen3_5MoeForConditionalGeneration(
            t.Qwen3_5MoeConfig(text_config=hybrid(1, 4, "ga") | MOE, vision_config=VISION)
        ),
        "qwen3": t.Qwen3ForCausalLM(t.Qwen3Config(**COMMON, **dense, head_dim=8, num_hidden_layers=2)),
        "llama": t.LlamaForCausalLM(
            t.LlamaConfig(
                **COMMON | {"hidden_size": 32},
                **dense,
                num_hidden_layers=2,
                attention_bias=True,
                mlp_bias=True,
                rope_parameters=LLAMA3_ROPE,
            )
        ),
    }


@torch.no_grad()
def redraw(model):
    """transformers' defaults hide faults: its norms are the identity and its GDN heads forget within a token."""
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):
            weight.copy_(torch.linspace(np.log(1e-4), np.log(0.1), len(weight)))
        elif "norm" in name and name.endswith("weight"):
            weight.add_(0.3 * torch.randn_like(weight))
        else:
            weight.normal_(0, 0.5 if "conv1d" in name else 0.2)
        # Values that bf16 holds exactly, so that a test may store them in either dtype.
        weight.copy_(weight.bfloat16().float())


def write_goldens(folder):
    torch.manual_seed(0)
    for name, model in tiny_models().items():
        redraw(model.eval())
        target = Path(folder) / name
        save = {"save_original_format": name != "moe_vision"}
        model.save_pretrained(target, **save)
        (target / "generation_config.json").unlink()
        tokens = torch.randint(VOCAB, (1, LENGTH))
        logits = model(tokens, use_cache=False).logits
        golden = {"tokens": tokens, "logits": logits.detach()}
        if name in ("dense", "moe"):
            golden["positions"] = torch.stack([torch.arange(LENGTH), *torch.randint(50, (2, LENGTH))])[:, None]
            unequal = model(tokens, position_ids=golden["positions"], use_cache=False)
            golden["logits_at_positions"] = unequal.logits.detach()
            torch.nn.functional.cross_entropy(logits[0, :-1], tokens[0, 1:]).backward()
            # Saving the gradients as weights gives them the checkpoint's names and layouts.
            for weight in model.parameters():
                weight.data = weight.grad
            model.save_pretrained(target / "gradients", **save)
            golden |= {f"grad.{k}": v for k, v in load_file(target / "gradients/model.safetensors").items()}
            shutil.rmtree(target / "gradients")
        save_file({key: value.contiguous() for key, value in golden.items()}, target / "golden.safetensors")


@torch.no_grad()
def run(path, inputs, outputs):
    inputs = np.load(inputs)
    architecture = getattr(transformers, transformers.AutoConfig.from_pretrained(path).architectures[0])
    model, report = architecture.from_pretrained(path, dtype=torch.float32, output_loading_info=True)
    assert not any(report.values()), report
    tokens = torch.from_numpy(inputs["tokens"]).long()
    results = {"logits": model(tokens, use_cache=False).logits.numpy()}
    if "new_tokens" in inputs:
        settings = {"max_new_tokens": int(inputs["new_tokens"]), "do_sample": False}
        greedy = model.generate(tokens, attention_mask=torch.ones_like(tokens), **settings)
        results["greedy"] = greedy[0, tokens.shape[1] :].numpy()
    np.savez(outputs, **results)


@torch.no_grad()
def save_logits(models, inputs, outputs):
    tokens = torch.from_numpy(np.load(inputs)["tokens"]).long()
    np.savez(outputs, logits=[model(input_ids=tokens, use_cache=False).logits.numpy() for model in models])


def run_adapters(inputs, outputs, *folders):
    import peft

    models = [peft.AutoPeftModelForCausalLM.from_pretrained(folder) for folder in folders]
    for model, folder in zip(models, folders, strict=True):
        assert peft.get_peft_model_state_dict(model).keys() == load_file(f"{folder}/adapter_model.safetensors").keys()
    save_logits(models, inputs, outputs)


def run_adapters_with_vision(inputs, outputs, *folders):
    import peft

    page = (Path(__file__).parents[2] / "docs/lora.md").read_text()
    (code,) = [block for block in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if "key_mapping" in block]
    models = []
    for folder in folders:
        base = peft.PeftConfig.from_pretrained(folder).base_model_name_or_path
        try:
            peft.PeftModel.from_pretrained(transformers.AutoModelForImageTextToText.from_pretrained(base), folder)
        except ValueError:
            exec(code.replace('"runs/lora/adapter"', repr(folder)), names := {})
            models.append(names["model"])
        else:
            raise AssertionError(f"{folder} loads under names that it does not have, and so changes nothing")
    save_logits(models, inputs, outputs)


def make_adapter(path, folder, inputs, outputs):
    import peft

    base = transformers.AutoModelForImageTextToText.from_pretrained(path)
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "in_proj_qkv", "down_proj"], init_lora_weights=False)
    torch.manual_seed(0)
    model = peft.get_peft_model(base, config)
    model.save_pretrained(folder)
    save_logits([model], inputs, outputs)


def list_dtypes(output, *folders):
    found = []
    for folder in folders:
        named = getattr(transformers, transformers.AutoConfig.from_pretrained(folder).architectures[0])
        models = [loader.from_pretrained(folder) for loader in (named, transformers.AutoModelForCausalLM)]
        found.append(sorted({str(weight.dtype) for model in models for weight in model.parameters()}))
    Path(output).write_text(json.dumps(found))


def fine_tune(path, inputs, outputs):
    rows = np.load(inputs)
    model = transformers.AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)
    optimizer = torch.optim.AdamW(model.parameters(), lr=float(rows["rate"]), betas=(0.9, 0.99), weight_decay=0)
    losses = []
    for segments, tokens, targets, trained in zip(
        *(rows[k] for k in ("ids", "tokens", "targets", "trained")), strict=True
    ):
        losses.append(0.0)
        for own in (segments == segment for segment in range(1, segments.max() + 1)):
            sequence = torch.tensor([[*tokens[own], targets[own][-1]]]).long()
            labels = sequence.where(torch.tensor([False, *trained[own].tolist()]), -100)
            loss = model(sequence, labels=labels, num_items_in_batch=int(trained.sum()), use_cache=False).loss
            loss.backward()
            losses[-1] += loss.item()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    np.savez(outputs, losses=losses)


def balanced_step(path, inputs, outputs):
    """The loss with its balance term, and the routers' gradients, on rows that are padded on the right."""
    rows = np.load(inputs)
    model = transformers.AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)
    tokens, live, labels = (torch.from_numpy(rows[name]).long() for name in ("tokens", "live", "labels"))
    options = {"output_router_logits": True, "use_cache": False}
    result = model(tokens, attention_mask=live, labels=labels, shift_labels=labels, **options)
    routers = [layer.mlp.gate.weight for layer in model.model.layers]
    gradients = torch.stack(torch.autograd.grad(result.loss, routers))
    np.savez(outputs, loss=result.loss.item(), balance=result.aux_loss.item(), routers=gradients.numpy())


if __name__ == "__main__":
    commands = {"goldens": write_goldens, "run": run, "sft": fine_tune, "dtypes": list_dtypes}
    commands |= {"adapters": run_adapters, "vision": run_adapters_with_vision, "new_adapter": make_adapter}
    commands["balance"] = balanced_step
    commands[sys.argv[1]](*sys.argv[2:])
