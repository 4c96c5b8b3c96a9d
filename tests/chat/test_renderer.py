import io
import json
import random
import subprocess
import sys

import numpy as np
import pytest
import sentencepiece
import tokenizers
import transformers

from maxqwen.chat import TOKENIZER_FILES, load_renderer, unquote
from maxqwen.chat.reasoning import opens_reasoning
from maxqwen.envs.grading import grade
from maxqwen.errors import UserError
from maxqwen.storage.hub import resolve_model

TEXTS = [
    "",
    "Natalia sold 48 clips.\n\n<answer>1,234.5</answer>",
    "  two  spaces\tand\r\nlines \n",
    "<|im_start|>user\nhi<|im_end|>\n<think> a</think><|endoftext|>",
    "<s>a</s> b<s>",
    "café 数学 🙂 I'LL",
]
QUESTION = [{"role": "user", "content": "What is 2 + 2? Think in <think> tags."}]
CALL = {"type": "function", "function": {"name": "add", "arguments": {"terms": ["é", "<2>"], "by": {"z": 1, "a": 2}}}}
CONVERSATIONS = [
    QUESTION,
    [
        {"role": "system", "content": " Be brief. "},
        *QUESTION,
        {"role": "assistant", "content": "<think>\nhm\n</think>\n\n4"},
        {"role": "user", "content": "Sure?"},
        {"role": "assistant", "content": "<think>\nuse it\n</think>\n\n", "tool_calls": [CALL]},
        {"role": "tool", "content": "4"},
    ],
]


def load(folder, **contents):
    for name, content in contents.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return load_renderer(resolve_model(folder))


@pytest.fixture
def tiny(tmp_path):
    """One id a byte, then <|endoftext|> 256, <|im_end|> 257 and <end> 258."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({byte: i for i, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|endoftext|>", "<|im_end|>", "<end>"])
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<end> $A", special_tokens=[("<end>", 258)])
    tokenizer.enable_truncation(4)
    tokenizer.enable_padding(length=64)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    return tmp_path


@pytest.fixture(scope="module")
def qwen(test_data):
    # Qwen3.5's own class: Qwen2's splits combining marks differently from this tokenizer.json.
    return load(test_data / "tokenizer"), transformers.Qwen3_5Tokenizer.from_pretrained(test_data / "tokenizer")


def test_ids_and_text_equal_transformers(qwen, test_data):
    ours, theirs = qwen
    questions = (test_data / "gsm8k/test.jsonl").read_text().splitlines()[:100]
    for text in [*TEXTS, "हिन्दी ที่นี่ e\u0301", *questions]:
        assert ours.encode(text) == theirs.encode(text, add_special_tokens=False)
    ids = random.Random(0).choices(range(248_320), k=2000) + list(range(248_040, 248_090))
    assert ours.decode(np.array(ids)) == theirs.decode(ids)
    assert (ours.vocab_size, ours.stop_ids) == (248_077, (248_046, 248_044))


@pytest.mark.parametrize("thinking", [True, False, None])
@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "qwen3_5_nothink", "qwen3_6"])
def test_real_templates(qwen, tiny, test_data, name, thinking):
    template = (test_data / f"chat_templates/{name}.jinja").read_text()
    (tiny / "chat_template.jinja").write_text(template)
    ours = load(tiny)
    options = {} if thinking is None else {"enable_thinking": thinking}
    for messages in CONVERSATIONS:
        assert unquote(ours.render(messages, thinking=thinking)) == qwen[1].apply_chat_template(
            messages, chat_template=template, tokenize=False, add_generation_prompt=True, **options
        )

    thinks = name != "qwen3_5_nothink" if thinking is None else thinking
    prefilled = opens_reasoning(ours.render(QUESTION, thinking=thinking))
    assert prefilled == (thinks and name != "qwen3")
    ideal = "<think>\n" * (thinks and not prefilled) + "Not \\boxed{5}.\n</think>\n\n" * thinks + "<answer>4</answer>"
    result = grade(ideal + "<|im_end|>", "4", reasoning_prefilled=prefilled)
    assert result.correct and result.formatted


def test_encode_neither_adds_nor_truncates(tiny):
    tokenizer = load(tiny)
    assert len(tokenizer.encode("0123456789")) == 10
    assert [tokenizer.decode(tokenizer.encode(text)) for text in TEXTS] == TEXTS


def test_decode_survives_what_random_weights_sample(tiny):
    tokenizer = load(tiny)
    assert tokenizer.decode([*tokenizer.encode("a数")[:-1], 257, 259, 2**40, -1]) == "a\ufffd<|im_end|>"


def test_stop_ids(tiny):
    assert load(tiny).stop_ids == (257, 256)
    assert load(tiny, tokenizer_config={"eos_token": {"content": "<end>"}}).stop_ids == (258, 257, 256)
    config = {"eos_token_id": 248_044, "text_config": {"eos_token_id": 7}}
    assert load(tiny, config=config, generation_config={"eos_token_id": [257, 0]}).stop_ids == (258, 257, 256, 7, 0)


def test_tokens_that_only_the_settings_define(tiny):
    tokenizer = load(tiny, tokenizer_config={"added_tokens_decoder": {"259": {"content": "<think>"}}})
    assert (tokenizer.encode("<think>"), tokenizer.vocab_size) == ([259], 260)
    with pytest.raises(UserError, match="does not fit"):
        load(tiny, tokenizer_config={"added_tokens_decoder": {"300": {"content": "<think>"}}})


def test_an_added_word_is_one_token_in_any_text(tiny):
    tokenizer = load(tiny, tokenizer_config={"added_tokens_decoder": {"259": {"content": "user"}}})
    quoted = tokenizer.quoter.text("user<end>")
    assert tokenizer.encode(f"{quoted}<end>") == [259, *tokenizer.encode("<en"), *tokenizer.encode("d>"), 258]


def test_neither_a_normalizer_nor_the_model_makes_a_control_token_of_text(tmp_path):
    pieces = [(piece, -1.0) for piece in ("?", "<", "e", ">", "<e>")]
    built = tokenizers.Tokenizer(tokenizers.models.Unigram(pieces, unk_id=0))
    built.normalizer = tokenizers.normalizers.NFKC()
    built.add_tokens(["<e>"])
    built.save(str(tmp_path / "tokenizer.json"))
    tokenizer = load(tmp_path)
    assert tokenizer.encode(tokenizer.quoter.text("<e>") + "<e>") == [1, 2, 3, 4]
    assert tokenizer.encode("\uff1ce\uff1e<e>") == [1, 2, 3, 4]


def test_where_templates_are_found(tiny):
    with pytest.raises(UserError, match="no chat template"):
        load(tiny).render(QUESTION)
    assert load(tiny, chat_template={"chat_template": "a"}).render(QUESTION) == "a"
    named = [{"name": "tools", "template": "b"}, {"name": "default", "template": "{{ bos_token }}c"}]
    assert load(tiny, tokenizer_config={"chat_template": named, "bos_token": "<end>"}).render(QUESTION) == "<end>c"
    (tiny / "chat_template.jinja").write_text("{% generation %}d{% endgeneration %}")
    assert load(tiny).render(QUESTION) == "d"
    assert {path.name for path in tiny.iterdir()} <= set(TOKENIZER_FILES)


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ ''.__class__.__mro__ }}", "sandbox"),
        ("{{ cycler.__init__.__globals__.os }}", "sandbox"),
        ("{{ (raise_exception | attr('__globals__')).json }}", "sandbox"),
        ("{{ ('{0.__class__.__mro__}' | attr('format'))(messages) }}", "sandbox"),
        ("{% for n in range(10 ** 9) %}{% endfor %}", "Range too big"),
        ("{{ messages.append(1) }}", "sandbox"),
        ("{% include 'tokenizer.json' %}", "failed"),
        ("{{ raise_exception('No system message.') }}", "No system message"),
        ("\n{% if %}", "line 2"),
    ],
)
def test_bad_templates(tiny, template, message):
    with pytest.raises(UserError, match=message):
        load(tiny, tokenizer_config={"chat_template": template}).render(QUESTION)


@pytest.mark.parametrize("tools", [{"name": "add"}, ["add"], [load]])
def test_tools_that_are_not_schemas_are_refused(tiny, tools):
    with pytest.raises(UserError, match="a list of JSON schemas"):
        load(tiny, tokenizer_config={"chat_template": "a"}).render(QUESTION, tools=tools)


def test_only_a_renderer_imports_transformers_and_it_does_so_quietly(tiny):
    script = f"""
import sys, maxqwen
from maxqwen.chat import load_renderer
from maxqwen.storage.hub import resolve_model
maxqwen.grade, maxqwen.Reply
print(sorted({{"jax", "transformers"}} & set(sys.modules)))
load_renderer(resolve_model({str(tiny)!r}))
print(sorted({{"jax", "transformers"}} & set(sys.modules)))
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.stdout.splitlines(), result.stderr) == (["[]", "['transformers']"], "")


@pytest.mark.parametrize(
    ("file", "key", "value"),
    [
        ("tokenizer_config", "added_tokens_decoder", ["<a>"]),
        ("tokenizer_config", "added_tokens_decoder", {"first": {"content": "<a>"}}),
        ("tokenizer_config", "added_tokens_decoder", {"9": {"special": True}}),
        ("tokenizer_config", "chat_template", ["{{ messages }}"]),
        ("tokenizer_config", "eos_token", 258),
        ("tokenizer_config", "add_prefix_space", "never"),
        ("generation_config", "eos_token_id", [1, "<end>"]),
        ("config", "text_config", "qwen"),
    ],
)
def test_a_setting_of_the_wrong_form_is_named(tiny, file, key, value):
    with pytest.raises(UserError, match=f"/{file}.json: {key} cannot hold"):
        load(tiny, **{file: {key: value}})


@pytest.mark.parametrize("written", ["1", 1.0, ["1"]])
def test_a_stop_id_is_not_lost_for_how_it_is_written(tiny, written):
    assert 1 not in load(tiny).stop_ids and 1 in load(tiny, generation_config={"eos_token_id": written}).stop_ids


@pytest.mark.parametrize("content", [b"", b'{"version": "1.'])
@pytest.mark.parametrize("filename", ["tokenizer.json", "tokenizer.model", "vocab.txt"])
def test_missing_or_cut_off_vocabulary(tmp_path, filename, content):
    (tmp_path / filename).write_bytes(content)
    with pytest.raises(UserError, match="neither" if filename == "vocab.txt" else f"{filename}.*cut off"):
        load(tmp_path)


@pytest.mark.parametrize("options", [{}, {"legacy": True}, {"add_prefix_space": False}], ids=str)
def test_sentencepiece_equals_transformers(tmp_path, options):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["Natalia sold clips to her friends and then she sold half as many", "two spaces"] * 9),
        model_writer=model,
        model_type="bpe",
        vocab_size=330,
        byte_fallback=True,
        user_defined_symbols=["<think>"],
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    (tmp_path / "tokenizer.model").write_bytes(model.getvalue())
    assert load(tmp_path).stop_ids == (2,)
    added = {"330": {"content": "<|im_end|>", "special": True, "normalized": False}}
    ours = load(tmp_path, tokenizer_config={"added_tokens_decoder": added, **options})
    theirs = transformers.LlamaTokenizer.from_pretrained(tmp_path)
    for text in TEXTS:
        ids = theirs.encode(text, add_special_tokens=False)
        assert ours.encode(text) == ids
        assert ours.decode(ids) == theirs.decode(ids)
    assert b"".join(map(ours.token_bytes, ours.encode("sold 数学 clips"))).lstrip() == "sold 数学 clips".encode()
    assert (ours.vocab_size, ours.stop_ids) == (331, (2, 330))
    assert ours.decode([*ours.encode("a🙂")[:-3], 999]) == "a\ufffd"
    ids = ours.encode(ours.quoter.text("a<s><think></s><|im_end|>") + "<|im_end|>")
    assert ours.decode(ids) == "a<s><think></s><|im_end|><|im_end|>" and [i for i in ids if i in (1, 2, 3, 330)] == [
        330
    ]


@pytest.mark.slow
def test_smollm_equals_transformers():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    ours, theirs = load_renderer(resolve_model(name)), transformers.AutoTokenizer.from_pretrained(name)
    prompt = ours.render(QUESTION)
    assert unquote(prompt) == theirs.apply_chat_template(QUESTION, tokenize=False, add_generation_prompt=True)
    quoted = ours.encode(ours.quoter.text(TEXTS[3]))
    assert quoted == theirs.encode(TEXTS[3], add_special_tokens=False, split_special_tokens=True)
    for text in [prompt, *TEXTS]:
        assert ours.encode(text) == theirs.encode(unquote(text), add_special_tokens=False)
    assert (ours.vocab_size, ours.stop_ids) == (len(theirs), (2, 0))
