import json
import signal
from contextlib import ExitStack

import httpx
import pytest

from tests.serve.servers import AUTHORIZED, MODEL, announced_url, process, until

OVERRIDES = [
    "rl.objective=m2po",
    "rl.max_staleness=8",
    "steps=100",
    "eval.every=5",
    "eval.limit=100",
    "checkpoint.every=0",
]
SERVER = ["serve", MODEL, "--max-prompt-tokens=32", "--max-new-tokens=40", "--slots=16"]


def logged(folder):
    path = folder / "metrics.jsonl"
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["full", "delta"])
def test_the_quickstart_learns_through_two_servers_of_which_one_is_killed_and_restarted(tmp_path, mode):
    run, logs = tmp_path / "run", [tmp_path / f"{name}.log" for name in ("steady", "killed", "restarted", "trainer")]

    def training(condition):
        assert trainer.poll() is None, logs[3].read_text()
        return condition(logged(run))

    def has_learnt_with_both(rows):
        counts = [row["rollout/servers"] for row in rows[1:]]
        accuracies = [row["eval/test/accuracy"] for row in rows if "eval/test/accuracy" in row]
        return 1 in counts and counts[-1] == 2 and accuracies[-1] >= accuracies[0] + 0.2

    with ExitStack() as stack:
        servers = [stack.enter_context(process(log, *SERVER, "--port=0")) for log in logs[:2]]
        urls = [announced_url(server, log) for server, log in zip(servers, logs, strict=False)]
        remote = ["rollout.engine=remote", f"rollout.servers={json.dumps(urls)}", f"sync.mode={mode}"]
        trainer = stack.enter_context(process(logs[3], "rl", "quickstart", f"output_dir={run}", *remote, *OVERRIDES))
        until(lambda: training(lambda rows: len(rows) > 5), 900, 0.2)
        http = stack.enter_context(httpx.Client(base_url=urls[1], trust_env=False, timeout=30, headers=AUTHORIZED))
        until(lambda: training(lambda _: http.get("/health").json()["waiting"]), 120)
        servers[1].kill()
        servers[1].wait()
        restarted = stack.enter_context(process(logs[2], *SERVER, f"--port={urls[1].rpartition(':')[2]}"))
        until(lambda: training(has_learnt_with_both), 1800, 0.2)
        assert http.get("/health").json()["version"] > 5
        restarted.terminate()
        assert restarted.wait(30) == -signal.SIGTERM

    steps = logged(run)[1:]
    total = {name: sum(row[name] for row in steps) for name in steps[0] if name.startswith(("sync/", "rollout/re"))}
    assert total["rollout/reissued_groups"] > 0 and 1 <= max(row["rollout/staleness"] for row in steps) <= 8
    assert max(row["policy/logprob_gap"] for row in steps) < 1e-4
    if mode == "delta":  # Whole weights go to each server at first, and to the one that returns.
        assert total["sync/full_transfers"] == 3 and total["sync/delta_transfers"] > 5
    else:
        assert total["sync/full_transfers"] > 8 and total["sync/delta_transfers"] == 0
    assert not [log.name for log in logs if "Traceback" in log.read_text()]
