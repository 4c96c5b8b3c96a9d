import math
import re
from typing import Literal

import pydantic
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from maxqwen.config import reader
from maxqwen.config.reader import dump_config, read_config, recipes_dir
from maxqwen.errors import UserError
from tests.work import counting_work


class Section(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(frozen=True, extra="forbid")


class Optimizer(Section):
    learning_rate: float = pydantic.Field(1e-6, ge=0)
    schedule: Literal["none", "cosine"] | None = "cosine"


class Rl(Section):
    group_size: int = pydantic.Field(8, ge=2)
    kl_beta: float = 0.0
    stop: tuple[str, ...] = ()

    @pydantic.model_validator(mode="after")
    def _rule(self):
        if self.kl_beta > self.group_size:
            raise ValueError("kl_beta is too large")
        return self


class Model(Section):
    path: str
    revision: str | None = None


class Config(Section):
    output_dir: str = "out"
    steps: int = 1
    thinking: bool | None = None
    limit: int | Literal["auto"] = "auto"
    weights: dict[str, float] = pydantic.Field(default_factory=dict)
    optimizer: Optimizer = Optimizer()
    rl: Rl = Rl(group_size=4)
    model: Model | None = None


@pytest.fixture
def read(tmp_path):
    def read(text, *overrides):
        (tmp_path / "c.yml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_config(Config, str(tmp_path / "c.yml"), overrides)

    return read


@pytest.fixture
def recipes(tmp_path, monkeypatch):
    folder = tmp_path / "recipes"
    folder.mkdir()
    (folder / "quickstart.yml").write_text("steps: 7\nmodel:\n  path: ${recipes}/tiny\n")
    monkeypatch.setattr(reader, "recipes_dir", lambda: folder)
    return folder


@pytest.mark.parametrize(
    ("key", "text", "expected"),
    [
        ("optimizer.learning_rate", "2e-5", 2e-5),
        ("optimizer.learning_rate", "1.0e6", 1e6),
        ("optimizer.learning_rate", "'3E-6'", 3e-6),
        ("optimizer.learning_rate", "1", 1.0),
        ("optimizer.learning_rate", ".inf", math.inf),
        ("steps", "010", 10),
        ("steps", "1e3", 1000),
        ("steps", "10_000", 10000),
        ("steps", "9007199254740993", 9007199254740993),
        ("thinking", "no", False),
        ("thinking", "TRUE", True),
        ("thinking", "None", None),
        ("output_dir", "2024", "2024"),
        ("output_dir", "no", "no"),
        ("output_dir", "12:30", "12:30"),
        ("output_dir", "2024-01-02", "2024-01-02"),
        ("output_dir", "", ""),
        ("model.revision", "010", "010"),
        ("model.revision", "12e3456", "12e3456"),
        ("model.revision", "None", None),
        ("model.revision", "~", None),
        ("model.revision", '"None"', "None"),
        ("optimizer.schedule", "none", "none"),
        ("optimizer.schedule", "Cosine", "cosine"),
        ("optimizer.schedule", "None", "none"),
        ("optimizer.schedule", "null", None),
        ("limit", "5", 5),
        ("limit", "auto", "auto"),
        ("rl.stop", "</answer>", ("</answer>",)),
        ("rl.stop", '[no, 010, "\\n"]', ("no", "010", "\n")),
        ("rl.stop", "<<", ("<<",)),
        ("rl.stop", "[]", ()),
        ("weights", "{a: 1e-1}", {"a": 0.1}),
    ],
)
def test_the_schema_decides_the_type(read, key, text, expected):
    for config in (read(f"model.path: m\n{key}: {text}"), read("model: {path: m}", f"{key}={text}")):
        for name in key.split("."):
            config = getattr(config, name)
        assert (config, type(config)) == (expected, type(expected))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("steps: yes", "c.yml:1: steps must be a whole number, not 'yes'"),
        ("steps: 1.5", "c.yml:1: steps must be a whole number"),
        ("steps: 1e-400", "c.yml:1: steps must be a whole number"),
        ("steps: 0x10", "c.yml:1: steps must be a whole number"),
        ("steps: 1,000", "c.yml:1: steps must be a whole number"),
        ("steps:", "c.yml:1: steps must be a whole number, not empty"),
        ("thinking: 1", "c.yml:1: thinking must be true or false or null"),
        ("output_dir: None", "c.yml:1: output_dir must be text, not null"),
        ("rl:\n  kl_beta: .nan", "c.yml:2: rl.kl_beta must be a number"),
        ("rl:\n  kl_beta: NaN", "c.yml:2: rl.kl_beta must be a number"),
        ("rl:\n  kl_beta: 1e999", "c.yml:2: rl.kl_beta must be a number"),
        ("rl:\n  kl_beta: true", "c.yml:2: rl.kl_beta must be a number"),
        ("\nrl:\n  group_size: 1", "c.yml:3: rl.group_size must be greater than or equal to 2, not 1"),
        ("rl:\n  kl_beta: 99", "c.yml: rl: kl_beta is too large"),
        ("rl: 3", "c.yml:1: rl must be a section of keys"),
        ("optimizer:\n  schedule: linear", "c.yml:2: optimizer.schedule must be one of none, cosine or null"),
        ("model:\n  revision: a", "c.yml: model.path is required"),
        ("steps: 1\nsteps: 2", "c.yml:2: steps is repeated; it is also at"),
        ("rl:\n  kl_beta: 1\nrl:\n  group_size: 2", "c.yml:3: rl is repeated"),
        ("rl:\n  kl_beta: 1\nrl.kl_beta: 2", "c.yml:3: rl.kl_beta is repeated"),
        ("steps: 1\nstpes: 2", "c.yml:2: unknown key stpes. Did you mean steps?"),
        ("rl:\n  Group-Size: 2", "c.yml:2: unknown key rl.Group-Size. Did you mean rl.group_size?"),
        ("learning_rate: 1", "Did you mean optimizer.learning_rate?"),
        ("rl:\n  num_generations: 2", "Did you mean rl.group_size?"),
        ("base_output_directory: x", "Did you mean output_dir?"),
        ("base_confg: x", "Did you mean base_config?"),
        ("rl:\n  zzz: 2", "The keys here are group_size, kl_beta, stop."),
        ("steps.a: 2", "unknown key steps.a"),
        ("rl:\n\tkl_beta: 1", "c.yml:2: not valid YAML: a tab"),
        ("output_dir: 'cut\nsteps: 1", "starts on line 1"),
        ("steps: 1\n\x01", "c.yml:2: not valid YAML: control character"),
        ("steps:\xa01\nlimit: 2", "c.yml:1: not valid YAML: a non-breaking space"),
        ("steps=1", "c.yml:1: a config is made of `key: value` lines"),
        ("steps: 1\n---\nsteps: 2", "c.yml:2: a second YAML document"),
        ("steps: !!python/object/apply:os.getpid []", "is not supported"),
        ("rl: &a {stop: *a}", "names no finished anchor"),
        ("base_config: gone.yml", "c.yml:1: base_config: "),
        ("base_config: c.yml", "goes in a circle"),
        (b"steps: 1\noutput_dir: caf\xe9", "c.yml:2: not valid UTF-8"),
        ("steps: " + "[" * 5000, "limit of 16 levels"),
        ("a: &a 1\nb: [" + "*a," * 101 + "]", "limit of 100 aliases"),
        ("a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(9)), "10,000 values"),
        ("steps: 1\n\n \xa0limit: 2\n  x: [", "c.yml:3: not valid YAML: a non-breaking space"),
        ("#" * 300_000, "larger than the limit"),
    ],
    ids=lambda value: repr(value[:30]),
)
def test_mistakes_are_named(read, text, message):
    with pytest.raises(UserError, match=re.escape(message)):
        read(text)


@pytest.mark.parametrize(
    ("unit", "growth"), [("[", 1), ("{a: ", 1), ("- ", 1), ("- &a b\n- *a\n", 1), (" \n", 10), ("1, ", 10)], ids=repr
)
def test_a_limit_ends_the_parsing_and_other_mistakes_cost_no_more_than_their_length(read, unit, growth):
    def calls(count):
        with counting_work() as work, pytest.raises(UserError, match=r"c\.yml"):
            read(unit * count + "a: ]")
        return work.calls

    assert calls(15_000) < 1.2 * growth * calls(1500)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("steps", "write key=value"),
        ("rl.group_size=1", "command line: rl.group_size must be greater"),
        ("rl.grop_size=1", "command line: unknown key rl.grop_size. Did you mean rl.group_size?"),
        ("rl.stop=[a", "command line: not valid YAML"),
        ("base_config=a", "only in a file"),
    ],
)
def test_bad_overrides_are_named(read, override, message):
    with pytest.raises(UserError, match=re.escape(message)):
        read("rl: {group_size: 3}", override)


@pytest.mark.parametrize("text", ["a: b # c", "[x]", "{y}", "k=v", "it's", "*", "C:\\new"])
def test_text_on_the_command_line_is_not_yaml(read, text):
    assert read("", f"output_dir={text}").output_dir == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_files_as_editors_save_them(read, encoding, newline):
    text = "---\nsteps: 3  \n\noutput_dir: |\n  é\n  数\nrl:\n  # kl_beta: 1\n...\n"
    assert read(text.replace("\n", newline).encode(encoding)) == Config(steps=3, output_dir="é\n数\n")


@pytest.mark.parametrize(("encoding", "line"), [("utf-16", 1), ("utf-32", 1), ("cp1252", 2)])
def test_another_encoding_is_refused(read, encoding, line):
    with pytest.raises(UserError, match=f":{line}: not valid UTF-8 text. Save the file as UTF-8"):
        read("steps: 3\noutput_dir: é\n".encode(encoding))


def test_anchors_and_merge_keys(read):
    config = read("weights: &w {kl_beta: 1, group_size: 5}\nrl:\n  <<: *w\n  kl_beta: 2")
    assert config.rl == Rl(group_size=5, kl_beta=2)


def test_layers_merge_in_order(read, tmp_path, recipes):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub/a.yml").write_text("base_config: b.yml\nrl: {kl_beta: 1, stop: [x]}")
    (tmp_path / "sub/b.yml").write_text("base_config: quickstart\nrl: {kl_beta: 2, stop: [y, z]}\noutput_dir: b")
    config = read("base_config: sub/a.yml\nmodel: {revision: r}\nlimit: 1", "limit=2", "limit=3")
    assert config == Config(
        steps=7,
        output_dir="b",
        limit=3,
        rl=Rl(group_size=4, kl_beta=1, stop=("x",)),
        model=Model(path=f"{recipes}/tiny", revision="r"),
    )


def test_recipes_by_name(recipes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "quickstart").mkdir()
    assert read_config(Config, "quickstart").steps == 7
    with pytest.raises(UserError, match="Did you mean the recipe quickstart"):
        read_config(Config, "quikstart")
    with pytest.raises(UserError, match="is a folder"):
        read_config(Config, "recipes")


def test_file_may_extend_the_recipe_of_its_own_name(recipes, tmp_path):
    (tmp_path / "quickstart.yml").write_text("base_config: quickstart\nlimit: 2")
    assert read_config(Config, str(tmp_path / "quickstart.yml")).steps == 7


def test_recipes_of_a_checkout(pytestconfig):
    assert recipes_dir() == pytestconfig.rootpath / "configs"


tricky = st.sampled_from(["", "None", "null", "~", "no", "010", "1e3", " a ", "a\r\nb", "\x85", "\ufeff", "<<", "- a"])
texts = st.text(max_size=12) | tricky


@settings(derandomize=True, deadline=None, database=None)
@given(
    st.builds(
        Config,
        output_dir=texts,
        steps=st.integers(),
        thinking=st.none() | st.booleans(),
        optimizer=st.builds(Optimizer, learning_rate=st.floats(0), schedule=st.sampled_from(["none", None])),
        rl=st.builds(Rl, group_size=st.integers(2), stop=st.lists(texts, max_size=3).map(tuple)),
        model=st.none() | st.builds(Model, path=texts, revision=st.none() | texts),
    )
)
def test_dump_reads_back_equal(tmp_path_factory, config):
    path = tmp_path_factory.getbasetemp() / "dump.yml"
    path.write_text(dump_config(config), "utf-8")
    assert read_config(Config, str(path)) == config
    assert Config.model_validate(yaml.safe_load(path.read_text("utf-8"))) == config


@settings(derandomize=True, deadline=None, database=None, max_examples=200)
@given(st.lists(st.sampled_from([*"\n :-[]{},'\"#?|>.!1", "rl", "stop", "steps", "<<", "&a", "*a", ": "]), max_size=14))
def test_any_text_is_read_or_refused_cleanly(tmp_path_factory, pieces):
    path = tmp_path_factory.getbasetemp() / "junk.yml"
    path.write_text("".join(pieces))
    try:
        assert isinstance(read_config(Config, str(path)), Config)
    except UserError as error:
        assert "junk.yml" in str(error)
