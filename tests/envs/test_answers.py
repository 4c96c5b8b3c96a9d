"""What counts as the answer, and when two answers are equal. All labels here and in cases.jsonl are model-labelled."""

import json
from pathlib import Path

import pytest

from maxqwen.chat.reasoning import opens_reasoning
from maxqwen.data.answers.extraction import gold_answer
from maxqwen.envs.grading import grade
from maxqwen.errors import UserError

CASES = [json.loads(line) for line in Path(__file__).with_name("cases.jsonl").read_text("utf-8").splitlines()]


def verdict(completion, gold):
    result = grade(completion, gold, reasoning_prefilled=False)
    assert not result.grader_failed
    return result.correct


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["kind"])
def test_labelled_cases(case):
    result = grade(case["completion"], case["gold"], reasoning_prefilled=case["reasoning_prefilled"])
    assert (result.correct, result.grader_failed) == (case["correct"], False)


@pytest.mark.parametrize(
    "completion",
    [
        "**Answer:** Janet makes **$18** every day.",
        "**Answer:** She sells 9 eggs and makes **$18** a day.",
        "**Final Answer:**\nJanet makes $18 every day at the farmers' market.",
        "### Final Answer\n\n$$\n18\n$$",
        "### ✅ Final Answer:\n\n**$18**",
        "#### Final Answer\n18 dollars",
        "**Final Answer**\n\\[\n18\n\\]",
        "**Answer**: 18",
        "Answer: 18\nExplanation: 9 * 2.",
        "ANSWER: $18$",
        "Answer = 18",
        "Answer: Mr. Smith's farm has 18 apples.",
        "**Answer: 18** ✅",
        "The final answer is $2 \\cdot 3^2$, as shown above.",
        "<answer>The area is \\(\\sqrt{324}\\).</answer>",
        "<answer>She has 2 bags.\nEach holds 9.\n18</answer>",
        "\\boxed{18}\n#### 2nd method\nAdd.",
        "\\boxed{18}\n#### B\nAdd.",
        "So the answer is 18",
        "So the answer is: 18.",
        "So the answer is \\(18\\).",
        "The answer is 18!",
        "The answer is eighteen.",
        "The answer is approximately 18 dollars.",
        "The answer is, therefore, 18.",
        "The final answer is $18$. I hope it is correct.",
        "The final answer is 18 because 9 * 2 = 18.",
        "The final answer is 18 eggs for all 3 days.",
        "The final answer is 18 (9 eggs at $2 each).",
        "The final answer is 18, not 21.",
        "The final answer is 9 * 2 = 18.",
        "\\boxed{21}. No, the final answer is that she makes $18.",
        "The final answer is:\n\n\\boxed{18}",
        "The final answer is $\\boxed 18$.",
        "\\text{Final Answer: } 18",
        "答案是18。",
        "最终答案：１８个",
        "\\fbox{18}",
        "\\boxed {18}",
        "\\boxed{\\text{Answer: } 18}",
        "\\boxed{\\boxed{18}}",
        "\\boxed{18}. The answer is correct.",
        "\\boxed{18}. This answer is consistent with step 2.",
        "\\boxed{18}\n\nLet us check the answer: 18 / 2 = 9.",
        "\\boxed{18}\n\n#### Verification",
        "\\boxed{18}\n\n#### 3. Check\n9 + 9",
        "\\boxed{18}\n\n#### Step 3",
        "\\boxed{18}\n\n#### 2 Checking the result\nFine.",
        "\\boxed{18}\n\n##### 7",
        "\\boxed{18} and then a cut-off \\boxed{2",
        "A stray } and { do not hide \\boxed{18}",
        "So 9 * 2 = 18. #### 18",
        "####18",
        "#### $18",
        "#### **18**",
        "#### 18 dollars\nThanks!",
        "<answer>\n18\n</answer>",
        "<answer>Janet makes $18 every day.</answer>",
        "<answer>The answer is 18.</answer>",
        "<answer>9 eggs at $2 give \\boxed{18}</answer>",
        "<answer>Total = 9 × 2 = $18 per day</answer>",
        "<answer>17.6 ≈ 18</answer>",
        "<answer><answer>18</answer></answer>",
        "<answer>18</answer> as asked, in <answer>...</answer> tags",
        "<answer>18</answer><answer>21",
        "<answer>18</answer><think>or \\boxed{21}?</think>",
        "#### 18<|im_end|>",
        "The answer is 18<|endoftext|>",
        "The answer is 18</s>",
    ],
)
def test_ways_to_answer_18(completion):
    assert verdict(completion, "18")
    assert not any(verdict(completion, other) for other in ("1", "2", "3", "8", "9", "21", "-18", "180"))


@pytest.mark.parametrize(
    "completion",
    [
        "She makes 18 dollars.",
        "18",
        "<answer>18",
        "18</answer>",
        "\\boxed{18",
        "#### 18. Count the eggs",
        "Final answer:\n18. First count the eggs\n21. Then sell them",
        "The answer is not 18.",
        "The answer isn't 18.",
        "Answer: it can't be 18",
        "Answer: more than 18",
        "Answer: between 18 and 21",
        "The answer is 18 or 21.",
        "The answer is 18, or maybe 21.",
        "The answer is 18 (or 21).",
        "The answer is 18 if Sunday counts, otherwise 21.",
        "The answer is 18 apples and 21 pears.",
        "Answer: either **18** or 21",
        "Answer: she has **18** and he has **21**",
        "<answer>18, 21</answer>",
        "<answer>It is $18$ or $21$.</answer>",
        "<answer>It is $18 or $21.</answer>",
        "<answer>It is not $2 \\cdot 9$.</answer>",
        "<answer>It is 21 or\n18</answer>",
        "<answer>18; 21</answer>",
        "<answer>18 21</answer>",
        "<answer>18\n21</answer>",
        "<answer>18-21</answer>",
        "<answer>18 to 21</answer>",
        "<answer>18/21</answer>",
        "<answer>18,21</answer>",
        "<answer>(18, 21)</answer>",
        "<answer>x = 21 or x = 18</answer>",
        "<answer>x = 21, x = 18</answer>",
        "<answer>" + " ".join(map(str, range(100))) + "</answer>",
        "<answer>18 hours 21 minutes</answer>",
        "<answer>18 million</answer>",
        "<answer>18 and a half</answer>",
        "<answer>half of 18</answer>",
        "<answer>18 squared</answer>",
        "<answer>18 or more</answer>",
        "<answer>negative 18</answer>",
        "<answer>-$18</answer>",
        "<answer>18²</answer>",
        "<answer>1 8</answer>",
        "<answer>18万</answer>",
        "\\boxed{18!}",
        "\\boxed{18x}",
        "\\boxed{18i}",
        "\\boxed{18t}",
        "\\boxed{18 ab}",
        "\\boxed{18\\sqrt{2}}",
        "\\boxed{\\pm 18}",
        "\\boxed{x \\ge 18}",
        "\\boxed{x >= 18}",
        "\\boxed{x \\neq 18}",
        "\\boxed{x != 18}",
        "\\boxed{<18}",
        "\\boxed{18+}",
        "<answer>18}+{3</answer>",
        "\\boxed{18 (\\exp{t} + \\alpha)}",
        "\\boxed{18_9}",
        "\\boxed{18.0000001}",
        "\\boxed{18 + 10^{-30}}",
        "\\boxed{18.\\overline{3}}",
        "\\boxed{9 \\cdot 2 \\text{ million}}",
        "\\boxed{9 \\cdot 2 \\text{ or 21}}",
        "\\boxed{\\text{not } 18}",
        "<think><answer>18</answer></think>",
        "<answer>1<think></think>8</answer>",
        "<answer>18</answer></think>",
        "<answer>18</answer><think>but",
    ],
)
def test_ways_not_to_answer_18(completion):
    assert not verdict(completion, "18")
    assert not verdict(completion, "21")


@pytest.mark.parametrize(
    ("answer", "gold"),
    [
        ("25", "025"),
        ("27", "27.0"),
        ("+2", "2"),
        ("$-5", "-5"),
        ("–5", "-5"),
        (".5", "\\frac12"),
        ("½", "0.5"),
        ("1½", "1.5"),
        ("1 4/5", "1\\frac{4}{5}"),
        ("\\dfrac{9}{5}", "1.8"),
        ("\\frac{-1}{3}", "-1./3"),
        ("5/9", "\\frac 59"),
        ("36 000", "36000"),
        ("36\\,000", "36000"),
        ("11111111100", "11,\\! 111,\\! 111,\\! 100"),
        ("32348", "\\$32,\\!348"),
        ("1.5 million", "1500000"),
        ("$1.5 \\text{ million}$ dollars", "1,500,000"),
        ("3.83 \\times 10^{35}", "3.83e35"),
        ("2.5 × 10⁻³", "0.0025"),
        ("50%", "50"),
        ("50\\%", "0.5"),
        ("50 percent", "50\\%"),
        ("5 m", "5"),
        ("5km", "5"),
        ("5", "5 m"),
        ("60 km/h", "60"),
        ("9.8 \\text{ m/s}^2", "9.8"),
        ("15 cm²", "15\\mbox{ cm}^2"),
        ("15 sq. ft.", "15"),
        ("$12/hour", "12"),
        ("$12 a day", "12"),
        ("20°C", "20"),
        ("3 times", "3"),
        ("5th", "5"),
        ("7 years old", "7"),
        ("4 T-shirts", "4"),
        ("270/7", "\\frac{270}7\\text{ degrees}"),
        ("\\textbf{(113) }", "113"),
        ("5", "x=5"),
        ("\\frac{1}{3} \\approx 0.33", "\\frac13"),
        ("evelyn", "\\text{Evelyn}"),
        ("C", "\\text{(C)}"),
        ("52", "52_8"),
        ("4210_5", "4210_{5}"),
        ("2^{10}", "1024"),
        ("2**10", "1024"),
        ("x = \\sqrt{16}", "4"),
        ("√8", "2\\sqrt2"),
        ("sqrt(8)", "2\\sqrt2"),
        ("\\frac{1}{\\sqrt3}", "\\frac{\\sqrt{3}}{3}"),
        ("\\frac{\\sqrt3}{2} \\approx 0.866", "\\frac{\\sqrt{3}}{2}"),
        ("0.5\\pi", "\\frac{\\pi}{2}"),
        ("12π square inches", "12\\pi"),
        ("2\\sqrt5 \\text{ cm}", "\\sqrt{20}"),
        ("-5i + 6", "6 - 5i"),
        ("ab + 2a + 5b + 10", "(a+5)(b+2)"),
        ("-2 \\text{ and } 1", "1,-2"),
        ("1+\\sqrt{19}, 1-\\sqrt{19}", "1 \\pm \\sqrt{19}"),
        ("(3, \\pi/2)", "\\left( 3, \\frac{\\pi}{2} \\right)"),
        ("[-2, 7]", "x \\in [-2,7]"),
        ("y = 3 + 2x", "y = 2x + 3"),
        ("\\begin{bmatrix} 0.2 \\\\ -3.6 \\end{bmatrix}", "\\begin{pmatrix} 1/5 \\\\ -18/5 \\end{pmatrix}"),
    ],
)
def test_equal_values(answer, gold):
    assert verdict(f"<answer>{answer}</answer>", gold)


@pytest.mark.parametrize(
    ("answer", "gold"),
    [
        ("0.333333333333", "\\frac13"),
        ("1.414214", "\\sqrt2"),
        ("3.14159265358979", "\\pi"),
        ("0", "1e-9"),
        ("0", "\\sqrt{2} \\cdot 10^{-20}"),
        ("10^{-21}", "10^{-20}"),
        ("9007199254740993", "9007199254740992"),
        ("0.5\\%", "50\\%"),
        ("50", "0.5"),
        ("1,5", "15"),
        ("1, 200", "1200"),
        ("1,200", "1, 200"),
        ("seat", "\\text{east}"),
        ("B", "\\text{(C)}"),
        ("52_9", "52_8"),
        ("2", "2k"),
        ("2m", "2k"),
        ("5", "5m"),
        ("1.25", "\\frac{5}{4} m"),
        ("x", "x + 1"),
        ("(3,4)", "(3,4]"),
        ("(4,2)", "(2,4)"),
        ("1", "1,-2"),
        ("1, -2, 3", "1,-2"),
        ("0", "5x - 7y + 11z + 4 = 0"),
        ("0 = 0", "y = 2x + 3"),
        ("\\frac{0}{0}", "0"),
        ("\\infty", "5"),
    ],
)
def test_unequal_values(answer, gold):
    assert not verdict(f"<answer>{answer}</answer>", gold)


@pytest.mark.parametrize(
    ("completion", "prefilled", "formatted", "answer"),
    [
        ("a\n</think>\n\n<answer>18</answer>", True, True, "18"),
        ("</think><answer>18</answer><|im_end|>", True, True, "18"),
        ("<think>a</think>So: <answer> 7 </answer>.", False, True, "7"),
        ("<answer>18</answer>", False, True, "18"),
        ("\\boxed{7} no, <answer>\\boxed{18}</answer>", False, True, "18"),
        ("<answer>18</answer> The answer is right.", False, True, "18"),
        ("<answer>18</answer>", True, False, None),
        ("<answer>18</answer></think>\\boxed{18}", True, False, "18"),
        ("<answer>7</answer> no, \\boxed{18}", False, False, "18"),
        ("<answer>18</answer><think>a</think>", False, False, "18"),
        ("<answer> </answer>\n#### 18", False, False, "18"),
        ("<answer>...</answer>", False, False, None),
        ("<answer>\\boxed{}</answer>", False, False, None),
        ("Put it between <answer> and </answer>.", False, False, None),
    ],
)
def test_format_is_a_separate_reward(completion, prefilled, formatted, answer):
    free = grade(completion, "18", reasoning_prefilled=prefilled)
    strict = grade(completion, "18", reasoning_prefilled=prefilled, require_tags=True)
    assert (free.formatted, free.answer, free.correct) == (formatted, answer, answer == "18")
    assert (strict.formatted, strict.correct) == (formatted, formatted and answer == "18")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("She has 9 * 2 = <<9*2=18>>18.\n#### 18", "18"),
        ("So it is.\n#### yes", "yes"),
        ("First \\boxed{1}, then $\\boxed{\\frac{1}{\\{2\\}}}$. The answer is 5 times less.", "\\frac{1}{\\{2\\}}"),
        ("We add 2 and 3 to get the total.\nThe answer is: 5", "5"),
        ("<answer>4</answer>", "4"),
        (" 025 ", "025"),
        ("New York", "New York"),
        ("\\begin{pmatrix} 1 \\\\\n 2 \\end{pmatrix}", "\\begin{pmatrix} 1 \\\\\n 2 \\end{pmatrix}"),
        ("She sold 24 clips in May and so she sold 72 clips in all.", None),
        ("It is 48/2 = <<48/2=24>>24", None),
        ("It is 5.\n####", None),
        ("\\boxed{}", None),
        ("So \\boxed{12", None),
        (" ", None),
    ],
)
def test_gold_answer(text, expected):
    assert gold_answer(text) == expected
    assert expected is None or gold_answer(expected) == expected


def test_reference_without_an_answer_is_an_error():
    with pytest.raises(UserError, match="holds no answer"):
        grade("<answer>1</answer>", "", reasoning_prefilled=False)


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        ("<|im_start|>assistant\n<think>\n", True),
        ("<|im_start|>assistant\n<think>\nOkay,", True),
        ("<|im_start|>assistant\n<think>\n\n</think>\n\n", False),
        ("<|im_start|>user\nReason after <think>.<|im_end|>\n<|im_start|>assistant\n", False),
        ("User: use <think> tags.\nAssistant:", False),
        ("User: end with </think>.\nAssistant: <think>\n", True),
    ],
)
def test_opens_reasoning(prompt, expected):
    assert opens_reasoning(prompt) is expected
