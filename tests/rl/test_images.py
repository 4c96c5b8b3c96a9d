"""Episodes with images, from the data and from environments, played by a scripted engine."""

import dataclasses
import io
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import maxqwen
from maxqwen import StepResult
from maxqwen.chat import load_renderer
from maxqwen.config.schema import LogConfig
from maxqwen.config.tasks import task_settings
from maxqwen.distributed.hosts.codec import decode, encode
from maxqwen.engine import Sampling
from maxqwen.errors import UserError
from maxqwen.plan.activations import estimate_working_bytes
from maxqwen.plan.layout import lay_out
from maxqwen.plan.targets import parse_target
from maxqwen.rl.async_rollouts import AsyncRollouts
from maxqwen.rl.curriculum import mix_of
from maxqwen.rl.episodes import records
from maxqwen.rl.evaluation import offline
from maxqwen.rl.rollouts import Rollouts, Training
from maxqwen.rl.sets import SetLoader
from maxqwen.rl.tasks import Passed, open_tasks
from maxqwen.rl.train import preview
from maxqwen.train.loggers import open_loggers
from maxqwen.train.tower import image_reader
from maxqwen.train.wiring import run_origin
from tests.pictures import SHAPE, TEMPLATE, data_url, noise, png, seeing_model
from tests.rl.scripted import ScriptedEngine, config_with, publish
from tests.runs import QUICKSTART
from tests.sft.support import write_rows
from tests.workloads import model_of, plan_of, rl_workload

PAD = SHAPE.pad_token
ON = "images.enabled=true"
WIDE = noise(0)
LARGE = noise(1, 70, 90)  # over the tower's limit
# Earlier replies lose all before their "!", as Qwen's lose their reasoning.
REWRITING = TEMPLATE.replace("{{ m.content }}", "{{ m.content.split('!')[-1] }}")
CALL = '<tool_call>{"name": "look", "arguments": {}}</tool_call><|im_end|>'


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    seeing_model(folder / "model")
    seeing_model(folder / "rewriting", REWRITING)
    WIDE.save(folder / "wide.png")
    LARGE.save(folder / "large.png")
    write_rows(folder / "text.jsonl", [{"question": "Go", "answer": "1"}])
    write_rows(
        folder / "rows.jsonl", [{"question": "A<image>B<image>", "images": ["wide.png", "large.png"], "answer": "1"}]
    )
    return folder


def settings(folder, *more):
    own = f"model.path={folder}/model", f"data.train={folder}/rows.jsonl", "data.eval=null", "data.instruction=''"
    return config_with(*own, *more)


def opened(config, code=None):
    origin = run_origin(config)
    renderer = load_renderer(origin.tokenizer)
    images = image_reader(config.images, origin, renderer, keeps_size=True)
    tasks = open_tasks(task_settings(config), renderer, 96, {"": Passed(environment=code)}, images)
    return tasks, SetLoader(tasks[""]).training_set()[0].problems


def play(folder, code, *more, reply=lambda request, index: "x<|im_end|>", size=1):
    tasks, problems = opened(settings(folder, *more), code)
    engine = ScriptedEngine(reply, tasks[""].renderer)
    return Rollouts(engine, tasks).play(problems, size, Sampling(99), (0,))[0], engine.requests


def play_text(folder, code, *more, **options):
    return play(folder, code, f"data.train={folder}/text.jsonl", *more, **options)


def showing(*turns):
    """An environment whose messages have these contents."""

    class Showing:
        def reset(self, task):
            self.left = list(turns)
            return self.step(None).messages

        def step(self, reply):
            if not self.left:
                return StepResult(rewards={"done": 1})
            return StepResult([{"role": "user", "content": self.left.pop(0)}], done=False)

    return Showing


def part(source):
    return {"type": "image", "image": source}


def assert_shows(holder, tokens, *images):
    """The request or sample has just these images, each on pads between the template's two tokens."""
    assert len(holder.images) == len(images)
    for (start, picture), image in zip(holder.images, images, strict=True):
        assert list(tokens[start - 1 : start + picture.tokens + 1]) == [PAD - 1, *[PAD] * picture.tokens, PAD + 1]
        size = picture.grid[1] * 8, picture.grid[0] * 8
        assert picture.decode().resize(size, Image.BICUBIC).tobytes() == image.resize(size, Image.BICUBIC).tobytes()


def test_a_rows_images_reach_one_request_each_sample_and_the_reward(folder):
    seen = []
    group, [request] = play(folder, lambda reply, task: seen.append(task) or 1, size=3)
    assert request.samples == 3
    assert_shows(request, request.prompt, WIDE, LARGE)
    for episode in group:
        assert_shows(episode.samples[0], episode.samples[0].tokens, WIDE, LARGE)
    assert [[each.tobytes() for each in task["images"]] for task in seen] == [[WIDE.tobytes(), LARGE.tobytes()]] * 3


@pytest.mark.parametrize(
    "content",
    [
        [part(LARGE)],
        [part(png(LARGE))],
        [{"type": "image_url", "image_url": {"url": data_url(LARGE)}}],
        ({"image": LARGE}, {"type": "text", "text": "?"}),
        ["Look", LARGE],
        ["Look", [LARGE]],
        part(LARGE),
        LARGE,
    ],
)
def test_an_environment_gives_an_image_at_any_turn(folder, content):
    [episode], requests = play_text(folder, showing([part(WIDE)], "Next", content), ON)
    [sample] = episode.samples
    assert [len(request.images) for request in requests] == [1, 1, 2]
    assert_shows(requests[-1], requests[-1].prompt, WIDE, LARGE)
    assert_shows(sample, sample.tokens, WIDE, LARGE)
    assert len(json.dumps(episode.record())) < 1000 and str(sample.images[1].picture) in episode.record()["completion"]


def test_a_class_gets_its_rows_images_and_may_draw_on_them(folder):
    class Drawing:
        def reset(self, task):
            self.screen = task["images"][0]
            return [{"role": "user", "content": [part(self.screen)]}]

        def step(self, reply):
            self.screen.paste("red", (0, 0, *self.screen.size))
            return StepResult([{"role": "user", "content": [part(self.screen)]}], done=False)

    group, requests = play(folder, Drawing, ON, "environment.max_turns=2", size=2)
    assert [request.samples for request in requests] == [2, 1, 1]
    for episode in group:
        assert_shows(episode.samples[0], episode.samples[0].tokens, WIDE, Image.new("RGB", WIDE.size, "red"))


@pytest.mark.parametrize(("model", "samples"), [("model", 1), ("rewriting", 3)])
def test_a_sampled_pad_is_not_an_image(folder, model, samples):
    said = "<|image_pad|>!<|vision_start|><|image_pad|><|vision_end|><|im_end|>"
    environment = showing("<|image_pad|>", [part(WIDE)], [part(LARGE)])
    [episode], _ = play_text(folder, environment, ON, f"model.path={folder}/{model}", reply=lambda *_: said)
    assert len(episode.samples) == samples
    last = episode.samples[-1]
    assert_shows(last, last.tokens, WIDE, LARGE)
    sampled_pads = 6 if samples == 1 else 4
    assert (last.tokens == PAD).sum() == sum(each.picture.tokens for each in last.images) + sampled_pads
    assert not any(last.scored[each.start : each.end].any() for each in last.images)


@pytest.mark.parametrize("turns", [[[part(WIDE)]], ["Go", [part(WIDE)]]])
def test_an_image_without_the_setting_stops_the_run(folder, turns):
    with pytest.raises(UserError, match=r"Set images\.enabled=true"):
        play_text(folder, showing(*turns), "environment.failure_reward=0")


def test_a_path_is_not_opened_and_a_bad_image_costs_its_episode(folder):
    path = folder / "wide.png"
    named = [part(str(path)), part(path), part({"path": str(path)}), {"type": "image_url", "image_url": path.as_uri()}]
    named += [part("wide.png"), part(f" {path}")]
    others = [(part(b"junk"), "is none of JPEG"), ({"type": "video", "video": "a.mp4"}, "is a video")]
    for content, complaint in [(each, "No path is opened") for each in named] + others:
        [episode], requests = play_text(folder, showing("Go", [content]), ON)
        assert complaint in episode.failure and episode.error.cause == "invalid_result" and len(requests) == 1


def calling_once(request, index):
    return "x<|im_end|>" if request.oldest_version else CALL


@pytest.fixture(scope="module")
def quoting(folder):
    """The settings for a tokenizer that can spell a call."""
    model = seeing_model(folder / "quoting")
    (model / "tokenizer.json").write_text((model / "tokenizer.json").read_text().replace('"#":', '"\\"":'))
    return f"model.path={model}"


def test_a_tool_may_return_an_image_but_not_name_one(folder, quoting):
    def shown(result, *more):
        def look():
            return result

        environment = maxqwen.tool_environment([look], lambda reply, task: 1, max_result_chars=400)
        [episode], (_, request) = play(folder, environment, quoting, ON, *more, reply=calling_once)
        return request, episode.transcript[1]

    for result in (WIDE, ["a" * 500, WIDE, {"zoom": 2}], [part(data_url(WIDE))]):
        request, text = shown(result)
        assert_shows(request, request.prompt, WIDE, LARGE, WIDE)  # The row's come first, at its marks.
        assert len(text) < 500
    path = str(folder / "wide.png")
    for result in (path, [part(path)], [{"image": path}]):
        request, text = shown(result, f"data.train={folder}/text.jsonl")
        assert not request.images and path in text


@pytest.mark.slow
def test_an_mcp_tool_may_return_an_image(folder, quoting, caplog):
    mcp = pytest.importorskip("mcp")
    script = str(Path(__file__).parents[1] / "envs/mcp_server.py")
    server = mcp.StdioServerParameters(command=sys.executable, args=[script], env={"PICTURE": f"{folder}/wide.png"})
    with maxqwen.MCPTools(mcp.Client(server), ["look"]) as tools:
        environment = maxqwen.tool_environment(tools, lambda reply, task: 1)
        [episode], (_, request) = play_text(folder, environment, quoting, ON, reply=calling_once)
        assert_shows(request, request.prompt, WIDE)
        assert episode.transcript[1].startswith("[tool] Here<image ")
        [episode], _ = play_text(folder, environment, quoting, reply=calling_once)
        assert episode.transcript[1] == "[tool] Here\n[image]" and "images.enabled=true" in caplog.text


def tool_env(result=None, **options):
    def look():
        return result

    return maxqwen.tool_environment([look], lambda reply, task: 1, **options)


def on_row(folder, row):
    return f"data.train={write_rows(folder / 'parts.jsonl', [row])}"


@pytest.mark.parametrize("more", [[], [ON]])
def test_a_tool_environment_shows_the_rows_images(folder, caplog, more):
    content = [{"type": "image"}, {"type": "text", "text": "?"}]
    rows = [{"messages": [{"role": "user", "content": [part("wide.png"), *content[1:]]}]}]
    rows += [{"messages": [{"role": "user", "content": content}], "image": "wide.png"}]
    rows += [rows[0] | {"image": "wide.png"}, {"question": "?", "img": "wide.png"}]
    rows += [{"question": "<image> what", name: "wide.png"} for name in ("image_path", "Image")]
    for row in rows:
        _, [request] = play(folder, tool_env(), *more, on_row(folder, row))
        assert_shows(request, request.prompt, WIDE)
    _, [request] = play(folder, tool_env(), "images.enabled=false")
    assert not request.images and "unread" not in caplog.text


def test_only_a_real_column_of_images_is_named_as_unread(folder, caplog):
    for environment in (tool_env(), showing("Go")):
        _, [request] = play(folder, environment, on_row(folder, {"question": "?", "image": "python:3.11"}))
        assert not request.images and "images.enabled" not in caplog.text
    write_rows(folder / "parts.jsonl", [{"question": "?"}, {"question": "?", "image_path": "missing.png"}])
    _, problems = opened(settings(folder, f"data.train={folder}/parts.jsonl"), showing("Go"))
    assert problems[1].task()["image_path"] == "missing.png"
    assert "'image_path' is left unread" in caplog.text and "only with images.enabled=true" in caplog.text


@pytest.mark.parametrize(
    ("prompt", "shown"),
    [
        (lambda row: row["question"], [WIDE, LARGE]),
        (lambda row: "Go", [WIDE, LARGE]),
        (lambda row: [{"role": "user", "content": row["question"]}], [WIDE, LARGE]),
        (lambda row: [{"role": "user", "content": [{"type": "image"}] * 2}], [WIDE, LARGE]),
        (lambda row: [{"role": "user", "content": [row["images"][1], row["question"]]}], [LARGE]),
        (lambda row: [{"role": "user", "content": "Go"}], []),
    ],
)
def test_a_prompt_function_keeps_the_rows_images(folder, prompt, shown):
    _, [request] = play(folder, tool_env(prompt=prompt))
    assert_shows(request, request.prompt, *shown)


def test_an_image_anywhere_in_a_result_is_shown_with_the_text_around_it(folder, quoting):
    record = dataclasses.make_dataclass("Record", ["picture", "caption"])
    for result, shown, words in [
        (part(WIDE), [WIDE], ""),
        (part(data_url(WIDE)), [WIDE], ""),
        ({"image": WIDE, "caption": "cat"}, [WIDE], "cat"),
        ([part(WIDE) | {"caption": "cat"}], [WIDE], "cat"),
        (["hi", [WIDE, LARGE]], [WIDE, LARGE], "hi"),
        ([WIDE, {"hits": [record(LARGE, "cat")], "image": "a.png"}], [WIDE, LARGE], "a.png"),
    ]:
        [episode], (_, request) = play_text(folder, tool_env(result), quoting, ON, reply=calling_once)
        assert_shows(request, request.prompt, *shown)
        assert words in episode.transcript[1] and "PIL" not in episode.transcript[1]


@pytest.mark.parametrize("code", [lambda reply, task: 1, tool_env()])
def test_a_row_without_pictures_is_not_searched_for_them(folder, monkeypatch, code):
    row = {"question": "?", "tests": [{"in": [1]}]}
    _, [problem] = opened(settings(folder, on_row(folder, row)), code)
    monkeypatch.delattr("maxqwen.data.columns.map_pictures")
    assert problem.task() == row and problem.task()["tests"] is not problem.row["tests"]


@pytest.mark.slow
def test_a_run_is_scored_without_the_images_that_it_left_unread(folder, tmp_path, monkeypatch):
    run = tmp_path / "moved"
    shutil.copytree(folder / "model", run / "export")
    trained = settings(folder, f"data.eval={folder}/rows.jsonl")
    (run / "config.yml").write_text(trained.model_dump_json())
    (run / "metrics.jsonl").touch()
    identity = {"lora": "off"}
    monkeypatch.setattr("maxqwen.train.resumed_images.newest_identity", lambda path: identity if path == run else {})
    monkeypatch.setattr(offline, "_play", lambda config, model, sets: (bool(model.vision), bool(sets[0][0].parts)))

    def scored(*more):
        config = settings(folder, f"data.eval={folder}/rows.jsonl", f"model.path={run}/export", *more)
        return offline.evaluate_saved(config, str(folder / "model"))

    assert scored() == [(False, False)] * 2
    other = shutil.copy(folder / "rows.jsonl", folder / "other.jsonl")
    assert scored(ON) == scored(f"data.eval={other}") == [(True, True)] * 2
    identity["images.max_tokens"] = 1024
    assert scored() == [(True, True)] * 2


def test_problems_and_episodes_cross_hosts_with_each_picture_once(folder):
    tasks, [problem] = opened(settings(folder), lambda reply, task: 1)
    received = decode(encode(problem.to_send(tasks[""].images)))
    assert received == problem and received.task()["images"][1].tobytes() == LARGE.tobytes()
    assert len(encode(problem.to_measure())) < 1000 and decode(encode(problem.to_measure())).parts == problem.parts
    group, _ = play_text(folder, showing("Go", [part(LARGE)]), ON, size=8)
    assert len(encode(group)) - 8 * len(encode(group[0])) < -7 * 32 * 64 * 2
    for episode in decode(encode(group)):
        assert episode.samples[0].images == group[0].samples[0].images
        assert_shows(episode.samples[0], episode.samples[0].tokens, LARGE)


def test_the_probe_of_a_stale_step_shows_its_prompts_images(folder, monkeypatch):
    config = settings(folder, "rl.max_staleness=1", "rl.prompts_per_step=1", "rl.group_size=2")
    tasks, _ = opened(config)
    engine = ScriptedEngine(lambda *_: "x<|im_end|>", tasks[""].renderer)
    rollouts = AsyncRollouts(engine, tasks)
    mix = mix_of({"": SetLoader(tasks[""]).training_set()[0]}, {"": 1}, 0)
    monkeypatch.setattr("maxqwen.rl.parity.ParityChecks.of_step", lambda *_: None)
    with rollouts.running(Training(mix, config.rl, Sampling(9), 2, 0, None), range(1, 2), 0):
        publish(rollouts, 0)
        [[sample, _]] = rollouts.next().check.samples
    _, probe = engine.requests
    assert_shows(probe, probe.prompt, WIDE, LARGE)
    assert_shows(sample, sample.tokens, WIDE, LARGE)


@pytest.mark.slow
def test_tensorboard_shows_the_images_and_the_file_has_stand_ins(folder, tmp_path):
    colours = [(200, 30, 30), (20, 40, 220)]
    red, blue = (Image.new("RGB", (24, 16), colour) for colour in colours)
    group, _ = play_text(folder, showing([part(data_url(red))], [part(blue)]), ON, size=2)
    with open_loggers(tmp_path, LogConfig(), {}, total_steps=3, resume_step=None) as loggers:
        for logger in loggers:
            logger.episodes(3, "samples/train", records([group], "train"))
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert events.Tags()["images"] == ["samples/train/image_1", "samples/train/image_2"]
    for tag, colour in zip(events.Tags()["images"], colours, strict=True):
        [event] = events.Images(tag)
        pixels = np.asarray(Image.open(io.BytesIO(event.encoded_image_string)), int)
        assert event.step == 3 and pixels.shape == (16, 24, 3) and np.abs(pixels - colour).max() <= 2
    [text] = events.Tensors("samples/train/text_summary")
    assert text.tensor_proto.string_val[0].count(b"image_1, image_2") == 2
    for line in (tmp_path / "samples.jsonl").read_text().splitlines():
        assert json.loads(line)["messages"][0]["content"] == [part(str(group[0].pictures[0]))]
        assert len(line) < 800 and "base64" not in line


def test_what_cannot_see_is_refused_by_name(folder):
    coarse = seeing_model(folder / "coarse")
    for file in (coarse / "config.json", coarse / "preprocessor_config.json"):
        file.write_text(file.read_text().replace('"patch_size": 4', '"patch_size": 8'))
    for more, complaint in [
        (["rollout.engine=vllm"], "rollout.engine=vllm takes none"),
        (["rollout.engine=remote", "rollout.servers=[http://127.0.0.1:1]"], "rollout.engine=remote takes none"),
        (["teacher.path=http://127.0.0.1:1"], "the server at teacher.path=.* without seeing them"),
        ([f"teacher.path={coarse}"], "cannot see them: its tower has another patch_size"),
    ]:
        with pytest.raises(UserError, match=f"this run has images, and .*{complaint}"):
            preview(settings(folder, *more))
    with pytest.raises(UserError, match="cannot see them: it has no vision tower"):
        rl_workload(settings(folder, ON, f"teacher.path={QUICKSTART}/model"))


@pytest.mark.slow
def test_a_plan_counts_the_engines_tower(folder):
    from safetensors.numpy import load_file

    tower = sum(x.nbytes for name, x in load_file(folder / "model/model.safetensors").items() if "visual" in name)
    target = parse_target("v5e-1")

    def config(*more):
        return settings(folder, "model.compute_dtype=float32", "data.max_prompt_tokens=64", *more)

    def held(*more):
        return plan_of(config(*more), target).by_activity["sampling"].by_kind

    assert (
        held(ON)["frozen"] == 2 * tower and held(ON, "lora.rank=2")["frozen"] == held("lora.rank=2")["frozen"] + tower
    )
    assert held(ON, "images.train_tower=true")["engine"] == held()["engine"] + tower
    model = model_of(config(), run_origin(config()).architecture, "tpu")
    layouts = (lay_out(rl_workload(config(ON, f"rl.prompts_per_step={count}")), model, target) for count in (64, 640))
    small, large = map(estimate_working_bytes, layouts)
    assert small["tower"] > 0 and large["gradient"] > small["gradient"]
