"""The `maxqwen` command."""

import argparse
from importlib import import_module, metadata

from maxqwen.command import run_command

_COMMANDS = {
    "rl": ("maxqwen.rl.train", "train with GRPO"),
    "sft": ("maxqwen.sft.train", "fine-tune on conversations"),
    "eval": ("maxqwen.integrations.evaluate", "score a model, an adapter or a run on the sets of a config"),
    "init": ("maxqwen.integrations.init", "write a task of your own to start from"),
    "chat": ("maxqwen.integrations.chat", "talk to a model or a run"),
    "serve": ("maxqwen.integrations.serve.command", "serve a model to trainers and OpenAI clients"),
    "plan": ("maxqwen.plan.command", "say whether a run fits a TPU slice or GPUs, without either"),
    "submit": ("maxqwen.integrations.xpk", "start a run on a GKE cluster, with xpk"),
    "export": ("maxqwen.export", "write a run's checkpoint as a Hugging Face folder"),
}


def main() -> None:
    parser = argparse.ArgumentParser(
        "maxqwen",
        description="Post-training for Qwen3.5 in JAX. To try it: maxqwen rl quickstart",
        epilog="commands:\n" + "\n".join(f"  {name:8}{summary}" for name, (_, summary) in _COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"maxqwen {metadata.version('maxqwen')}")
    parser.add_argument("command", choices=_COMMANDS)
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="see maxqwen COMMAND --help")
    arguments = parser.parse_args()
    run_command(lambda: import_module(_COMMANDS[arguments.command][0]).main(arguments.arguments))
