"""A module is handed the sections that it reads, and not the whole config."""

import ast
from pathlib import Path

SOURCE = Path(__file__).parents[2] / "maxqwen"
# Each of these starts a command or a run, and hands its parts their sections.
ENTRY_POINTS = (
    *("cli/", "rl/train.py", "sft/train.py", "dpo/train.py", "train/trainer.py", "train/wiring.py"),
    *("plan/kinds.py", "plan/dry_run.py", "plan/released.py", "rl/evaluation/offline.py"),
)
# These read, store, compare or ship all of a run's settings.
KEEPERS = (
    *("config/", "train/settings.py", "train/run_folder.py", "train/recorder.py", "train/identity.py"),
    *("rl/evaluation/subject.py", "integrations/xpk/launch.py", "integrations/xpk/inputs.py"),
    "integrations/xpk/payload.py",
)


def test_only_entry_points_and_keepers_of_settings_know_the_whole_config():
    knowing = {
        file.relative_to(SOURCE).as_posix()
        for file in SOURCE.rglob("*.py")
        for node in ast.walk(ast.parse(file.read_text("utf-8")))
        if isinstance(node, ast.ImportFrom) and node.module == "maxqwen.config.schema"
        if any(alias.name == "Config" for alias in node.names)
    }
    allowed = ENTRY_POINTS + KEEPERS
    assert [name for name in knowing if not name.startswith(allowed)] == []
    assert [start for start in allowed if not any(name.startswith(start) for name in knowing)] == []
