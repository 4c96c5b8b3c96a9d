"""Defines every setting, in frozen sections. A field's description is its entry in docs/settings.md."""

import re
from typing import Annotated, ClassVar, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, field_validator, model_validator

DEFAULT_INSTRUCTION = "Give the final answer between <answer> and </answer>."
OWN_TEST_SPLIT = "auto"
# Far from every usual training seed, even for a generator that seeds each row with its seed plus the row's index.
EVAL_SEED_OFFSET = 10**9
MOST_DRAFT_TOKENS = 8


def _names_an_object(name: str) -> str:
    where, _, attributes = name.rpartition(":")
    if not (where and all(map(str.isidentifier, attributes.split(".")))):
        raise ValueError("write it as file.py:name or module:name")
    return name


type CodeName = Annotated[str, AfterValidator(_names_an_object)]
type Scalar = bool | int | float | str | None


class Section(BaseModel):
    """A group of settings, which cannot change once it is built and refuses unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class ModelConfig(Section):
    """Says which model to start from and how it computes."""

    path: str = Field(min_length=1, description="A model folder, a hub id, or another [saved model](saved-models.md).")
    revision: str | None = Field(default=None, description="Hub branch, tag or commit. The run records the commit.")
    tokenizer: str | None = Field(
        default=None, description="Folder or hub id of the tokenizer, if it is not at `path`."
    )
    tokenizer_revision: str | None = Field(default=None, description="As `revision`, for `tokenizer`.")
    init: Literal["pretrained", "random"] = Field(
        default="pretrained", description="`random` needs only `config.json`."
    )
    compute_dtype: Literal["auto", "bfloat16", "float32"] = Field(
        default="auto",
        description="`auto` is bfloat16 on accelerators and float32 on CPU. Master weights are always FP32.",
    )
    kernels: Literal["auto", "xla"] = Field(
        default="auto", description="`xla` replaces every custom kernel with plain XLA."
    )
    quantization: Literal["fp8", "mxfp8"] | None = Field(
        default=None, description="For SFT: dense and expert matmuls in 8 bits; see [long-context.md](long-context.md)."
    )


class DataConfig(Section):
    """Says where the training and evaluation sets are, and how a row becomes a prompt."""

    train: str = Field(
        default="openai/gsm8k",
        min_length=1,
        description="A [file, folder or hub set](sources.md): problems for RL, conversations for SFT, pairs for DPO.",
    )
    eval: str | tuple[str, ...] | dict[str, str] | None = Field(
        default=OWN_TEST_SPLIT,
        description="Likewise, from the `test` split. Several are a list, or `name: source` lines; null is none. "
        "`auto` is the test split of `train`, if it has one.",
    )
    revision: str | None = Field(default=None, description="Hub revision of `train`. The run records the commit.")
    eval_revision: str | dict[str, str] | None = Field(
        default=None,
        description="Hub revision of `eval`, or one for each source; `revision` for the training set.",
    )
    question_column: str | None = Field(default=None, description="Needed only for an unusual column name.")
    answer_column: str | None = Field(default=None, description="Needed only for an unusual column name.")
    prompt: str | None = Field(
        default=None,
        description="Builds the question from columns, as in `'{title}: {body}'`; see [data.md](data.md#templates).",
    )
    metrics_by: str | None = Field(
        default=None, description="A column, such as `level`. Scores are also logged for each of its values."
    )
    instruction: str = Field(
        default=DEFAULT_INSTRUCTION, description="In RL, follows each question, after a blank line."
    )
    thinking: bool | None = Field(
        default=None,
        description="The chat template's `enable_thinking`; null keeps its default, or in SFT follows each reply.",
    )
    max_prompt_tokens: int = Field(default=512, ge=1, description="Longest rendered prompt.")
    long_prompts: Literal["error", "skip"] = Field(
        default="error", description="Stop at a longer prompt, or count and skip it."
    )

    @property
    def eval_sources(self) -> list[tuple[str | None, str]]:
        """Each evaluation set's given name, if it has one, and its source. `auto` gives the training set's source."""
        if self.eval == OWN_TEST_SPLIT:
            return [(None, self.train)]
        if isinstance(self.eval, dict):
            return list(self.eval.items())
        return [(None, source) for source in ((self.eval,) if isinstance(self.eval, str) else self.eval or ())]

    @model_validator(mode="after")
    def _one_way_to_the_question(self) -> Self:
        if self.prompt and self.question_column:
            raise ValueError("data.prompt and data.question_column both say what the question is; set one to null")
        return self


class ImagesConfig(Section):
    """Says whether a run takes images, how large they may be, and whether the vision tower trains."""

    enabled: bool | None = Field(
        default=None,
        description="Load the vision tower; null does so if the data has [images](images.md). An environment that "
        "gives images of its own needs true. False leaves a set's `image` and `video` columns unread.",
    )
    max_tokens: int = Field(
        default=1024, ge=1, description="Tokens of one image, at most. A larger image is shrunk to fit."
    )
    train_tower: bool = Field(default=False, description="The vision tower trains too. This needs `lora.rank=0`.")


class EnvironmentConfig(Section):
    """Names the user's environment or reward function, and limits its episodes and calls."""

    name: CodeName | None = Field(
        default=None, description="A class or reward function, as `file.py:name` or `module:name`; null grades maths."
    )
    max_turns: int = Field(default=8, ge=1, description="Replies in an episode, at most.")
    timeout: float = Field(default=60.0, gt=0, description="Seconds for one call of your code; then its episode fails.")
    workers: int = Field(default=256, ge=1, description="Calls of your code that run at once, on each host.")
    retries: int = Field(
        default=4, ge=0, description="Further calls of a reward function whose service fails, with waits that double."
    )
    failure_reward: float | None = Field(
        default=None, description="What an episode earns if a reply makes your code fail; null leaves it out."
    )
    outage_steps: int = Field(
        default=2, ge=0, description="Steps in a row that may be skipped because a service is down; then the run stops."
    )


class TaskConfig(Section):
    """Describes one of several training sets, with its environment."""

    train: str | None = Field(default=None, min_length=1, description="As `data.train`. Give this or `generator`.")
    eval: str | None = Field(
        default=OWN_TEST_SPLIT,
        min_length=1,
        description="As `data.eval`, for one set. With `generator`, `auto` is the rows of `seed` + 10^9.",
    )
    environment: CodeName | None = Field(default=None, description="As `environment.name`; null grades maths.")
    weight: float = Field(default=1.0, ge=1e-3, le=1e6, description="Its share of the prompts, beside the others'.")
    generator: CodeName | None = Field(
        default=None, description="A function `(size, seed, **options)` that makes the rows, as `file.py:name`."
    )
    size: int = Field(default=10_000, ge=1, description="For `generator`: rows to train on.")
    eval_size: int = Field(default=200, ge=1, description="For `generator`: rows to evaluate on.")
    seed: int = Field(default=0, ge=0, description="For `generator`: the seed of the training rows.")
    options: dict[str, Scalar | tuple[Scalar, ...]] = Field(
        default={}, description="For `generator`: its other arguments."
    )
    revision: str | None = Field(default=None, description="Hub revision of `train`. The run records the commit.")
    eval_revision: str | None = Field(default=None, description="Likewise, of `eval`.")
    question_column: str | None = Field(default=None, description="Replaces `data.question_column` for this task.")
    answer_column: str | None = Field(default=None, description="Replaces `data.answer_column` for this task.")
    prompt: str | None = Field(default=None, description="Replaces `data.prompt` for this task.")
    instruction: str | None = Field(default=None, description="Replaces `data.instruction` for this task.")
    max_turns: int | None = Field(default=None, ge=1, description="Replaces `environment.max_turns` for this task.")

    @model_validator(mode="after")
    def _one_source_of_rows(self) -> Self:
        if (self.train is None) == (self.generator is None):
            raise ValueError("a task needs exactly one of train and generator")
        if self.prompt and self.question_column:
            raise ValueError("prompt and question_column both say what the question is; set one to null")
        for name in ("size", "eval_size", "seed", "options") if self.train else ():
            if getattr(self, name) != TaskConfig.model_fields[name].default:
                raise ValueError(f"{name} is for a generator, and this task has train")
        return self


class RewardConfig(Section):
    """Sets the rewards of the built-in maths grader."""

    correct: float = Field(default=1.0, description="Reward for the right answer.")
    format: float = Field(default=0.1, description="Reward for closed reasoning followed by `<answer>…</answer>`.")
    require_tags: bool = Field(default=False, description="Only an answer in tags can be right.")


class MeshAxes(Section):
    """Sets the sizes of the mesh axes that both the trainer and the sampler have."""

    data: int = Field(default=1, description="Replicas. One axis may be -1, which takes the remaining devices.")
    fsdp: int = Field(default=-1, description="Splits the batch and every weight, which is gathered for use.")
    expert: int = Field(default=1, description="Splits the batch and the experts; tokens travel to their experts.")
    tensor: int = Field(default=1, description="Splits heads, MLP width, experts and vocabulary.")

    @field_validator("*")
    @classmethod
    def _positive_or_rest(cls, size: int) -> int:
        if size < 1 and size != -1:
            raise ValueError("must be at least 1, or -1 for the remaining devices")
        return size


class MeshConfig(MeshAxes):
    """Says how the trainer's weights and batches are split over the devices."""

    context: int = Field(
        default=1, description="Splits each row's tokens, and with `expert` the experts. For long sequences."
    )


class RolloutMeshConfig(MeshAxes):
    """Says how the sampler's weights and sequences are split over the devices."""

    data: int = Field(default=-1, description="As `mesh.data`, for the sampler.")
    fsdp: int = Field(default=1, description="As `mesh.fsdp`; slow here, since each token gathers the weights.")


class LoRAConfig(Section):
    """Says whether low-rank adapters train in place of the weights, and in which layers."""

    rank: int = Field(default=0, ge=0, description="Above 0, only adapters of this rank train; see [lora.md](lora.md).")
    alpha: float = Field(default=32.0, gt=0, description="An adapter's output is scaled by alpha / rank.")
    targets: tuple[Literal["attention", "gdn", "mlp", "experts"], ...] = Field(
        default=("attention", "gdn", "mlp", "experts"),
        min_length=1,
        description="The layers that get adapters. `mlp` includes an MoE's shared expert.",
    )

    @property
    def summary(self) -> str:
        """The adapters' settings as a phrase, which a resumed run compares with the saved one."""
        return (
            f"rank {self.rank}, alpha {self.alpha:g} on {', '.join(sorted(set(self.targets)))}" if self.rank else "off"
        )


class TrainerConfig(Section):
    """Trades the memory of a training pass against its speed. None of these changes a sample's gradient."""

    row_length: int | None = Field(
        default=None, ge=2, description="Tokens in a packed row; null fits the longest possible sample."
    )
    rows_per_device: int | None = Field(
        default=None, ge=1, description="Rows in one pass, at most; null [chooses by memory](training.md#passes)."
    )
    share_prompts: bool | None = Field(
        default=None,
        description="Compute [once](architecture.md#shared-prefixes) the tokens with which several samples begin, such "
        "as a group's prompt or a chat's history; null does so where it is estimated to be faster.",
    )
    remat: Literal["full", "elementwise"] | None = Field(
        default=None,
        description="What the backward pass recomputes; `elementwise` keeps the results of matmuls, of cuDNN's "
        "attention and of the head's softmax for 8,192 tokens, in more memory; null chooses likewise.",
    )
    unroll_layers: bool | None = Field(
        default=None,
        description="Compile every layer instead of looping over them. Slower to compile, but on a GPU it spares the "
        "loop's copies of what `remat` keeps. Checkpoints are the same; null chooses likewise.",
    )


class OptimizerConfig(Section):
    """Sets AdamW, its learning-rate schedule and the clipping of gradients."""

    learning_rate: float = Field(default=1e-6, ge=0, description="AdamW's peak rate.")
    schedule: Literal["constant", "cosine"] = Field(default="constant", description="After warm-up; cosine ends at 0.")
    warmup_fraction: float = Field(default=0.0, ge=0, lt=1, description="Share of the steps in which the rate rises.")
    beta1: float = Field(default=0.9, ge=0, lt=1, description="Decay of the gradient's mean.")
    beta2: float = Field(default=0.99, ge=0, lt=1, description="Decay of its square.")
    weight_decay: float = Field(
        default=0.0, ge=0, description="On matrices; not on norms, gates, routers or convolutions."
    )
    max_grad_norm: float = Field(default=1.0, gt=0, description="Larger gradients are scaled down to this norm.")


class RLConfig(Section):
    """Sets the RL objective and the number of samples in a step."""

    objective: Literal["grpo", "dr_grpo", "dapo", "gspo", "cispo", "m2po"] = Field(
        default="grpo", description="The loss; see [objectives.md](objectives.md)."
    )
    prompts_per_step: int = Field(default=8, ge=1, description="Questions in a step.")
    group_size: int = Field(default=8, ge=2, description="Completions for each question.")
    updates_per_step: int = Field(
        default=1, ge=1, description="Updates on a step's samples. Clipping acts from the second."
    )
    clip: float | None = Field(
        default=None, gt=0, description="The probability ratio is clipped to 1 ± this; null is the objective's range."
    )
    clip_high: float | None = Field(default=None, gt=0, description="Replaces `clip` above 1.")
    max_resamples: int = Field(default=4, ge=0, description="For `dapo`: rounds that replace groups of equal reward.")
    overlong_tokens: int | None = Field(
        default=None, ge=0, description="For `dapo`: the last tokens before the limit are penalised; null is a fifth."
    )
    second_moment: float = Field(default=0.04, gt=0, description="For `m2po`: the limit on the mean squared log-ratio.")
    max_staleness: int = Field(
        default=0, ge=0, description="Steps by which samples may lag the weights. Above 0, sampling overlaps training."
    )
    kl_beta: float = Field(
        default=0.0, ge=0, description="Weight of the k3 KL to the first model; 0 keeps no such copy."
    )
    importance_cap: float = Field(
        default=2.0, ge=1, description="Cap on a token's weight, trainer over sampler probability."
    )
    routing_replay: bool = Field(
        default=True,
        description="In an MoE, trainer and KL reference use the sampler's experts, which rounding can flip.",
    )
    mask_truncated: bool = Field(
        default=False, description="Leave completions that hit the length limit out of the loss."
    )
    max_logprob_gap: float | None = Field(
        default=None,
        gt=0,
        description="Stop above this `policy/logprob_gap`; null is 0.1 in bfloat16 and 0.001 in float32.",
    )
    mtp_weight: float = Field(
        default=0.1, ge=0, description="With `rollout.draft_tokens`, the weight of the MTP layer's own loss."
    )
    retire_after: int | None = Field(
        default=None,
        ge=1,
        description="A problem is [retired](tasks.md#retiring-solved-problems) once all its episodes were solved this "
        "many times in a row; null retires none.",
    )
    solved_reward: float = Field(
        default=1.0,
        description='For `retire_after`, without `info["correct"]`: the least reward of a solved episode. That is the '
        "part named `correct` if there is one, and otherwise the total.",
    )


def _check_no_secret(url: str) -> str:
    """A dry run prints the settings, and a job takes them."""
    if set(url) & set("@?#"):  # by its text, since a password may be what makes it invalid
        raise ValueError("a server's URL must not hold a password or a query; set MAXQWEN_TOKEN instead")
    return url


class TeacherConfig(Section):
    """Names the model that scores the student's tokens in on-policy distillation."""

    path: str | None = Field(
        default=None,
        min_length=1,
        description="A model to [distil](distillation.md) from, or the URL of a `maxqwen serve` that holds one.",
    )
    revision: str | None = Field(default=None, description="Hub revision of `path`. The run records the commit.")
    weight: float = Field(
        default=1.0, gt=0, description="A token's advantage gains this times the teacher's log-prob less the sampler's."
    )

    @property
    def is_given(self) -> bool:
        """Whether the run has a teacher."""
        return self.path is not None

    @property
    def is_served(self) -> bool:
        """Whether the teacher is behind a server, and not on the trainer's devices."""
        return (self.path or "").lower().startswith(("http://", "https://"))

    @model_validator(mode="after")
    def _url_holds_no_secret(self) -> Self:
        if self.is_served:
            _check_no_secret(self.path or "")
        return self


class RolloutConfig(Section):
    """Says which engine samples completions, on which devices and from what distribution."""

    engine: Literal["native", "vllm", "remote"] = Field(default="native", description="The sampler.")
    servers: tuple[str, ...] = Field(default=(), description="For `remote`: the URLs of `maxqwen serve` processes.")
    server_wait: float = Field(
        default=600.0, gt=0, description="Seconds to wait for a sampler's or a teacher's server, before stopping."
    )
    max_new_tokens: int = Field(default=512, ge=1, description="Longest completion.")
    temperature: float = Field(default=1.0, gt=0, description="Divides the logits, in sampler and trainer alike.")
    top_k: int = Field(default=0, ge=0, description="Sample from this many likeliest tokens; 0 for all.")
    top_p: float = Field(default=1.0, gt=0, le=1, description="Then from the likeliest that make up this probability.")
    stop: tuple[str, ...] = Field(
        default=(), description="Strings that end a completion outside its reasoning, as end-of-turn tokens do."
    )
    slots: int | None = Field(default=None, ge=1, description="Sequences decoded at once; null is a step's, up to 256.")
    prefill_chunk: int = Field(default=128, ge=1, description="Tokens read of each prompt in a pass over many.")
    draft_tokens: int = Field(
        default=0, ge=0, le=MOST_DRAFT_TOKENS, description="Tokens that the MTP layer guesses ahead; 0 for none."
    )
    device_fraction: float = Field(
        default=0.0, ge=0, lt=1, description="Share of the devices that only sample; 0 shares all."
    )
    mesh: RolloutMeshConfig = RolloutMeshConfig()

    @field_validator("stop", mode="before")
    @classmethod
    def _one_string_is_a_list(cls, stop: object) -> object:
        return (stop,) if isinstance(stop, str) else stop

    @field_validator("stop")
    @classmethod
    def _none_empty(cls, stop: tuple[str, ...]) -> tuple[str, ...]:
        if "" in stop:
            raise ValueError("an empty stop string would end every completion at once; use [] for none")
        return stop

    @field_validator("servers")
    @classmethod
    def _urls_hold_no_secret(cls, urls: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(map(_check_no_secret, urls))


class SyncConfig(Section):
    """Says how new weights are sent to remote samplers."""

    mode: Literal["full", "delta"] = Field(
        default="full", description="For `rollout.engine=remote`: send all weights, or only the values that changed."
    )


class SFTConfig(Section):
    """Sets the rows and the loss of supervised fine-tuning."""

    sequence_length: int = Field(default=2048, ge=2, description="Tokens in a row of supervised fine-tuning.")
    rows_per_step: int = Field(default=8, ge=1, description="Packed rows in a step, over all devices.")
    long_rows: Literal["error", "skip", "truncate"] = Field(
        default="error",
        description="Stop at a conversation that is longer than a row; or count it, and skip it or keep its start.",
    )
    mtp_weight: float = Field(
        default=0.0, ge=0, description="Above 0, the multi-token prediction layer trains too, with its loss times this."
    )
    balance_weight: float | None = Field(
        default=None,
        ge=0,
        description="The weight of an MoE's [balance loss](sft.md#balancing-experts); null is the model's "
        "`router_aux_loss_coef`, or on a resume what the run has trained with.",
    )


class DPOConfig(Section):
    """Sets the pairs and the loss of direct preference optimisation."""

    beta: float = Field(default=0.1, gt=0, description="Higher keeps the model closer to the one that it started from.")
    pairs_per_step: int = Field(default=32, ge=1, description="Pairs in a step, over all devices.")
    sequence_length: int = Field(default=1024, ge=2, description="Tokens in a prompt and one of its replies, at most.")
    long_rows: Literal["error", "skip"] = Field(
        default="error", description="Stop at a longer pair, or count and skip it."
    )
    plain_text: bool = Field(
        default=False, description="Replies continue a prompt that is text, with no chat template, as they do in TRL."
    )


class EvalConfig(Section):
    """Says how often a run evaluates, and on how much."""

    every: int = Field(default=100, ge=0, description="Steps between evaluations; 0 for only the first and the last.")
    limit: int | None = Field(default=None, ge=1, description="Use only this many rows of each set, from the top.")
    samples: int = Field(default=1, ge=1, description="Completions for each problem.")
    temperature: float | None = Field(
        default=None, ge=0, description="0 is greedy; null is greedy for one sample and `rollout.temperature` for more."
    )


class CheckpointConfig(Section):
    """Says how often a run saves a checkpoint, and which ones it keeps."""

    every: int = Field(default=100, ge=0, description="Steps between checkpoints; 0 for only the last.")
    keep: int = Field(default=2, ge=1, description="How many of the newest are kept.")
    keep_best: str | None = Field(
        default=None,
        description="A metric, such as `eval/test/accuracy`. The step with its best value is also saved and kept.",
    )
    best_is: Literal["auto", "highest", "lowest"] = Field(
        default="auto", description="For `keep_best`; `auto` is the lowest of a loss, and the highest of anything else."
    )


class LogConfig(Section):
    """Chooses the loggers that receive a run's metrics."""

    to: tuple[Literal["tensorboard", "wandb", "mlflow"], ...] = Field(
        default=("tensorboard",),
        description="Adds `wandb` or `mlflow` to TensorBoard; `[]` is none of the three. See [metrics.md](metrics.md).",
    )
    episodes: Literal["some", "all"] = Field(
        default="some", description="Log a step's first group and four of each evaluation set, or every episode."
    )

    @field_validator("to", mode="before")
    @classmethod
    def _one_name_is_a_list(cls, to: object) -> object:
        return (to,) if isinstance(to, str) else to


def shares_frozen_weights(lora: LoRAConfig, rollout: RolloutConfig, mesh: MeshConfig) -> bool:
    """Whether trainer and sampler read one copy of the frozen weights under LoRA."""
    return lora.rank > 0 and not rollout.device_fraction and mesh.context == 1


class Config(Section):
    """Holds all the settings of a run, and checks the rules that span several sections."""

    # A file or an override that brings in the first setting drops the others from the files beneath it.
    replacements: ClassVar[dict[str, tuple[str, ...]]] = {
        "tasks": ("data.train", "data.eval", "data.revision", "data.eval_revision", "environment.name")
    }

    output_dir: str = Field(min_length=1, description="The run folder. A run that finds checkpoints there resumes.")
    steps: int = Field(default=100, ge=0, description="Training steps.")
    seed: int = Field(default=0, ge=0, lt=2**31, description="Decides data order, sampling and random weights.")
    model: ModelConfig
    data: DataConfig = DataConfig()
    images: ImagesConfig = ImagesConfig()
    environment: EnvironmentConfig = EnvironmentConfig()
    tasks: dict[str, TaskConfig] = Field(
        default={},
        description="[Several sets](tasks.md) by name, in place of `data.train`, `data.eval` and `environment.name`.",
    )
    reward: RewardConfig = RewardConfig()
    mesh: MeshConfig = MeshConfig()
    lora: LoRAConfig = LoRAConfig()
    trainer: TrainerConfig = TrainerConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    rl: RLConfig = RLConfig()
    teacher: TeacherConfig = TeacherConfig()
    rollout: RolloutConfig = RolloutConfig()
    sync: SyncConfig = SyncConfig()
    sft: SFTConfig = SFTConfig()
    dpo: DPOConfig = DPOConfig()
    eval: EvalConfig = EvalConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    log: LogConfig = LogConfig()

    @property
    def longest_sample(self) -> int:
        """The most tokens that a prompt and its completion can have together."""
        return self.data.max_prompt_tokens + self.rollout.max_new_tokens

    @field_validator("tasks")
    @classmethod
    def _names_suit_metrics(cls, tasks: dict[str, TaskConfig]) -> dict[str, TaskConfig]:
        for name in tasks:
            if not re.fullmatch(r"[\w-]+", name):
                raise ValueError(f"a task's name is made of letters, digits, - and _, and {name!r} is not")
        return tasks

    @model_validator(mode="after")
    def _settings_have_a_use(self) -> Self:
        if self.rollout.draft_tokens and self.rollout.engine != "native":
            raise ValueError("rollout.draft_tokens needs rollout.engine=native")
        if self.rl.objective == "m2po" and (self.rl.clip or self.rl.clip_high):
            raise ValueError("m2po masks by rl.second_moment and does not clip; set rl.clip and rl.clip_high to null")
        if self.lora.rank and self.rollout.engine == "remote":
            raise ValueError("lora.rank needs rollout.engine=native or vllm; a server takes no adapters from a trainer")
        if self.images.train_tower and self.lora.rank:
            raise ValueError("images.train_tower needs lora.rank=0, since an adapter's file cannot hold the tower")
        if self.images.train_tower and self.images.enabled is False:
            raise ValueError("images.train_tower has no tower to train with images.enabled=false")
        if shares_frozen_weights(self.lora, self.rollout, self.mesh) and self.rollout.mesh.model_dump() not in (
            RolloutMeshConfig().model_dump(),
            self.mesh.model_dump(exclude={"context"}),
        ):
            raise ValueError("with lora.rank the sampler shares the trainer's weights and mesh; leave rollout.mesh out")
        if (self.rl.overlong_tokens or 0) > self.rollout.max_new_tokens:
            raise ValueError("rl.overlong_tokens is more than rollout.max_new_tokens")
        return self

    @model_validator(mode="after")
    def _remote_settings_agree(self) -> Self:
        remote = self.rollout.engine == "remote"
        if remote != bool(self.rollout.servers):
            raise ValueError("rollout.engine=remote and rollout.servers go together: set both or neither")
        if remote and self.rollout.device_fraction:
            raise ValueError("with rollout.engine=remote no device here samples, so rollout.device_fraction must be 0")
        if self.sync.mode == "delta" and not remote:
            raise ValueError("sync.mode=delta is for rollout.engine=remote; within a job, weights move between devices")
        return self

    @model_validator(mode="after")
    def _samples_fit_rows(self) -> Self:
        if self.trainer.row_length and self.trainer.row_length < self.longest_sample:
            raise ValueError(
                f"trainer.row_length={self.trainer.row_length} is less than "
                f"data.max_prompt_tokens + rollout.max_new_tokens = {self.longest_sample}"
            )
        return self
