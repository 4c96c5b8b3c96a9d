"""Reinforcement learning. `RLTrainer._train` is one step: the rollouts sample, the learner updates.

`Programs` builds the engine and the learner, and `RLTrainer._begin` joins them to the rollouts.
`python -m maxqwen.rl.train CONFIG [key=value ...]` is the same as `maxqwen rl`.
"""

import logging
import runpy
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import optax

from maxqwen.chat import load_renderer
from maxqwen.config.reader import Overrides
from maxqwen.config.redaction import printable
from maxqwen.config.schema import Config
from maxqwen.config.sources import with_settings, with_task_settings
from maxqwen.config.tasks import task_settings
from maxqwen.distributed import hosts
from maxqwen.distributed.mesh import batch_shards
from maxqwen.engine.lockstep import LockstepEngine
from maxqwen.engine.remote.client import check_urls
from maxqwen.engine.sync import with_frozen_weights
from maxqwen.envs.factory import name_in_settings
from maxqwen.errors import UserError
from maxqwen.rl.advantages import Advantage
from maxqwen.rl.async_rollouts import AsyncRollouts
from maxqwen.rl.curriculum import as_stored, mix_of
from maxqwen.rl.episodes import records
from maxqwen.rl.evaluation import evaluate, evaluation_report
from maxqwen.rl.metrics import by_task
from maxqwen.rl.outages import EpisodesFailed
from maxqwen.rl.rollouts import Rollouts, Training
from maxqwen.rl.served_teacher import ServedTeacher, TeacherFailed
from maxqwen.rl.sets import SetLoader, first_prompt, load_sets, mean_prompt_tokens, needed_tower
from maxqwen.rl.tasks import Passed, concerning, open_tasks, passed_tasks
from maxqwen.rl.teacher import Teacher
from maxqwen.rl.update import PolicyLearner
from maxqwen.rl.workload import RLWorkload
from maxqwen.train.identity import TEACHER, given_parts
from maxqwen.train.loss import TokenLoss
from maxqwen.train.report import Report
from maxqwen.train.settings import Source
from maxqwen.train.timer import PhaseTimer
from maxqwen.train.trainer import Callback, DataFacts, Trainer
from maxqwen.train.wiring import run_images, run_origin, workload_fields

_log = logging.getLogger(__name__)


class RLTrainer(Trainer):
    """Trains a model with GRPO or one of its kin. Use it in a `with` block, or call `close` when you are done.

    Making one checks the settings and the data, compiles, and loads the weights. If `output_dir` holds checkpoints, it
    resumes that run, and must be given the same Python objects again.

    - `config`: a YAML file, the name of a bundled recipe, or a dictionary of settings.
    - `overrides`: a dictionary of the command line's dotted keys, such as `{"rl.group_size": 4}`.
    - `train`, `eval`: a list of dictionaries, a `datasets.Dataset` or a source's name. They replace the `data` ones.
    - `environment`: a reward function `(reply, task)`, or a class with `reset` and `step`.
    - `tasks`: several sets in place of those three, as `{name: {"train": rows, "environment": judge, "weight": 2}}`.
    - `advantage`: a function from a NumPy array of rewards, `[groups, group_size]`, to advantages of that shape.
    - `loss`: a function from `Tokens` to a loss for each token. It replaces the objective's clipping and KL term.
    - `optimizer`: an optax optimiser. Of the `optimizer` settings only `max_grad_norm` then applies.
    - `callbacks`: functions `(step, metrics)` that are called after each step. One that returns True ends `fit`.
      One that also has the methods `episodes`, `flush` and `close` is a logger, and gets all that the run logs.
    """

    _command = "rl"
    _shared_faults = (EpisodesFailed, TeacherFailed)
    _workload: RLWorkload
    _learner: PolicyLearner
    _rollouts: Rollouts
    _served_teacher: ServedTeacher | None = None

    def __init__(
        self,
        config: Source = None,
        overrides: Overrides | None = None,
        *,
        train: Any = None,
        eval: Any = None,
        environment: Callable[..., Any] | str | None = None,
        tasks: Mapping[str, Mapping[str, Any]] | None = None,
        advantage: Advantage | None = None,
        loss: TokenLoss | None = None,
        optimizer: optax.GradientTransformation | None = None,
        callbacks: Iterable[Callback] = (),
    ) -> None:
        self._passed = {"": Passed(environment=None if isinstance(environment, str) else environment)}
        self._advantage = advantage
        self._loss = loss
        self._given_parts = given_parts(loss=loss, advantage=advantage)
        more: dict[str, Any] = {} if environment is None else {"environment.name": name_in_settings(environment)}
        if tasks is not None:
            more["tasks"], self._passed = passed_tasks(tasks)
        super().__init__(
            config, overrides, train=train, eval=eval, optimizer=optimizer, callbacks=callbacks, more_settings=more
        )

    def _train(self, step: int) -> tuple[Report, Any]:
        timer = PhaseTimer()
        self._rollouts.pop_idle_share()  # Leaves out the evaluation and the save before this step.
        with timer("step"):
            with timer("wait"):  # The engine writes replies, and the environments answer them with rewards.
                rollout = self._rollouts.next()
            with timer("train"):
                if self._served_teacher and not rollout.is_outage:
                    self._served_teacher.score(rollout.groups)
                metrics = rollout.metrics | self._learner.learn(rollout, version=step - 1)
            with timer("sync"):
                self._rollouts.publish(self._local_model(), version=step)
        metrics |= timer.pop()
        metrics["time/sampler_idle_share"] = self._rollouts.pop_idle_share()
        metrics["time/trainer_idle_share"] = metrics["time/wait"] / metrics["time/step"]
        firsts = [groups[0] for groups in by_task(rollout.groups).values()]
        shown = rollout.groups if self._config.log.episodes == "all" else firsts
        report = Report(metrics, {"samples/train": records(shown, "train")})
        return report, {
            "next_prompt": rollout.next_prompt,
            "curriculum": rollout.curriculum and as_stored(rollout.curriculum),
            "in_flight": self._rollouts.in_flight(rollout),
            "baselines": self._baselines,
            "outages": rollout.outages,
        }

    def _evaluate(self, *, is_final: bool = False) -> Report:
        if not self._eval_sets:
            return Report({}, {})
        config = self._config
        arguments = self._rollouts, self._eval_sets, config.eval, config.rollout, config.seed
        timer = PhaseTimer()
        with timer("eval"):
            results = self._rollouts.with_newest(lambda: evaluate(*arguments))
        # A service that is down for the baseline may well have the wrong address.
        rides_out = 0 < self.steps_done < config.steps and not is_final and config.environment.outage_steps > 0
        report = evaluation_report(results, keeps_all=config.log.episodes == "all", rides_out=rides_out)
        return report.joined(Report(timer.pop(), {}))

    def _make_workload(self) -> RLWorkload:
        workload = new_workload(self._config, self._loss)
        if self._loss and self._config.rl.kl_beta and not workload.has_reference:
            _log.info("Your loss does not read reference_logprobs, so it has no KL term whatever rl.kl_beta is")
        return workload

    def _open_data(self, given: Mapping[str, Any]) -> DataFacts:
        config = self._config
        if teacher := self._workload.local_teacher:
            teacher.check_tokenizer(self._renderer)
            self._config = with_settings(config, "teacher", revision=teacher.commit)
        vocab_size = self._origin.architecture.vocab_size
        images = run_images(config, self._origin, self._renderer, keeps_size=True)
        self._tasks = open_tasks(
            task_settings(config), self._renderer, vocab_size, self._passed, images, has_teacher=config.teacher.is_given
        )
        sets = load_sets(self._tasks, config.eval.limit, given)
        weights = {name: task.weight for name, task in self._tasks.items()}
        self._mix = mix_of({name: each.train for name, each in sets.items()}, weights, config.seed)
        self._eval_sets = [problems for each in sets.values() for problems in each.evaluations.values()]
        prompt_tokens = mean_prompt_tokens(self._tasks, {name: each.prompt_tokens for name, each in sets.items()})
        self._workload = replace(self._workload, prompt_tokens=prompt_tokens, vision=needed_tower(images))
        if config.teacher.is_served:
            self._served_teacher = ServedTeacher(
                str(config.teacher.path),
                config.rollout,
                config.longest_sample,
                self._renderer,
                vocab_size,
                self._interrupted,
            )
        identity = {key: value for each in sets.values() for key, value in each.identity.items()} | self._given_parts
        if not config.tasks:
            commits = {source: problems.commit for source, problems in sets[""].evaluations.items()}
            return DataFacts(sets[""].train.commit, commits, identity)
        for name, each in sets.items():  # A task's own settings record its commits.
            commit = next((problems.commit for problems in each.evaluations.values()), None)
            self._config = with_task_settings(self._config, name, revision=each.train.commit, eval_revision=commit)
        # Under the name that a run without tasks has too, so that neither resumes as the other.
        identity["data.train"] = "the tasks " + ", ".join(f"{name} (weight {weights[name]})" for name in sorted(sets))
        return DataFacts(None, dict.fromkeys(problems.name for problems in self._eval_sets), identity)

    def _identity(self) -> dict[str, Any]:
        identity = super()._identity()
        if teacher := self._workload.local_teacher:
            identity |= {TEACHER: "at teacher.path", "teacher.weight": self._config.teacher.weight}
            identity |= teacher.describe(self._programs.shapes)
        if served := self._served_teacher:
            identity |= {TEACHER: "behind a server", "teacher.weight": self._config.teacher.weight} | served.describe()
        return identity

    def _start_learner(self) -> None:
        super()._start_learner()
        if teacher := self._workload.local_teacher:
            weights = teacher.load(self._programs.shapes, self._learner.mesh)
            self._learner.teacher = partial(self._programs.teacher_scorer, weights)

    def _begin(self, progress: Any) -> None:
        config = self._config
        pack, description = self._workload.packer(batch_shards(self._placement.trainer))
        _log.info("%s", description)
        self._learner.reference = self._reference
        self._learner.prepare(
            self._scorer,
            pack,
            advantage=self._advantage,
            max_new_tokens=config.rollout.max_new_tokens,
            learns_only_from_advantages=self._workload.learns_only_from_advantages,
        )
        names = [problems.name for problems in self._eval_sets]
        progress = progress or {"next_prompt": 0, "in_flight": [], "baselines": names}
        self._baselines = progress["baselines"]
        if in_flight := progress["in_flight"]:
            _log.info("%d prompts were in flight, from %s on. They are sampled again", len(in_flight), in_flight[0])
        for name in names:
            if name not in self._baselines:
                _log.warning("%s was added after step 0, so it has no baseline. `maxqwen eval` gives one.", name)
        assert self._programs.engine and self._programs.route
        route = with_frozen_weights(self._programs.route, self._local_model())
        self._engine = LockstepEngine(self._programs.engine) if hosts.count() > 1 else self._programs.engine
        kind = AsyncRollouts if config.rl.max_staleness else Rollouts
        self._rollouts = kind(self._engine, self._tasks, self._interrupted)
        sampling = self._workload.sampling
        slots = self._workload.slots
        training = Training(self._mix, config.rl, sampling, slots, config.seed, route, config.teacher.is_given)
        steps = range(self.steps_done + 1, config.steps + 1)
        start = progress["next_prompt"], progress.get("outages", 0), progress.get("curriculum")
        self._stack.enter_context(self._rollouts.running(training, steps, *start))
        self._rollouts.publish(self._local_model(), self.steps_done)


def new_workload(config: Config, loss: TokenLoss | None = None) -> RLWorkload:
    """The workload, as far as the settings tell it. It refuses SFT's, which may come through `base_config`."""
    if config.model.quantization:
        raise UserError("model.quantization is for SFT; RL samples and trains in model.compute_dtype")
    if config.sft.mtp_weight:
        raise UserError("sft.mtp_weight is for SFT; RL trains the MTP layer when rollout.draft_tokens is above 0")
    teacher = config.teacher
    if teacher.is_served:
        check_urls([str(teacher.path)], "teacher.path")
    return RLWorkload(
        **workload_fields(config),
        rl=config.rl,
        rollout=config.rollout,
        sync=config.sync,
        teacher=teacher,
        tasks=list(task_settings(config).values()),
        loss=loss,
        local_teacher=Teacher(teacher.path, teacher.revision) if teacher.path and not teacher.is_served else None,
    )


def preview(config: Config) -> tuple[str, RLWorkload]:
    """For a dry run: checks the training prompts as a run does, and returns each task's first and the workload."""
    origin = run_origin(config)
    renderer = load_renderer(origin.tokenizer)
    workload = new_workload(config)
    if workload.local_teacher:
        workload.local_teacher.check_tokenizer(renderer)
    images = run_images(config, origin, renderer, keeps_size=True)
    vocab_size = origin.architecture.vocab_size
    tasks = open_tasks(task_settings(config), renderer, vocab_size, images=images, has_teacher=config.teacher.is_given)
    total_weight = sum(task.weight for task in tasks.values())
    texts = []
    means = {}
    for name, task in tasks.items():
        with concerning(name):
            problems, means[name] = SetLoader(task).training_set()
            first = first_prompt(task, problems[0])
        heading = f"# Prompt 1 of {len(problems):,} ({problems[0].origin}, {len(first.tokens)} tokens)"
        share = f" in the task {name}, which has {task.weight / total_weight:.1%} of the prompts" if name else ""
        texts.append(f"{heading}{share}\n{printable(first.text)}")
    workload = replace(workload, prompt_tokens=mean_prompt_tokens(tasks, means), vision=images.needed_shape)
    return "\n\n".join(texts), workload


if __name__ == "__main__":
    sys.argv.insert(1, "rl")
    runpy.run_module("maxqwen", run_name="__main__")
