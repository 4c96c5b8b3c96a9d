"""Units, times, choices, floats, equations, lists and mentioned think tags. All labels are model-labelled."""

import pytest

from maxqwen.chat.reasoning import opens_reasoning
from maxqwen.data.answers.extraction import gold_answer
from maxqwen.envs.grading import grade

# Each line is an answer, then `==` or `!=`, then the reference.
PAIRS = r"""
3 minutes != 3 hours
3 hrs == 3 hours
3 h == 3 hours
3 days != 3 weeks
It takes 3 minutes. != 3 hours
It takes $3$ minutes. != 3 hours
It takes $3$ hours. == 3 hours
She walks 2 laps in **3 minutes** != 3 hours
3 \text{ min} != 3\text{ hours}
5 kg != 5 g
5 KG == 5 kilograms
5 mg != 5 kg
5 lbs == 5 pounds
5 lbs != 5 kg
5 ml != 5 liters
5 litres == 5 L
12 inches != 12 feet
12 in == 12 inches
12 in total == 12 feet
12 feet tall == 12 ft
5km != 5 miles
4 quarters != 4 dimes
5000 m != 5 km
5 mW != 5 megawatts
5 MB != 5 GB
5 square meters != 5 m
5 square meters == 5 m^2
5 sq. ft. == 5 square feet
5 cm² != 5 \text{ cm}^3
5 cubic centimeters == 5 \text{ cm}^3
60 mph != 60 km/h
60 mph == 60 miles per hour
60 miles != 60 mph
5 meters per second == 5 m/s
5 km/h != 5 m/s
9.8 \text{ m/s} != 9.8 \text{ m/s}^2
20°C != 20°F
20 degrees Celsius == 20^\circ C
20 degrees == 20°C
20 degrees Fahrenheit != 20 degrees Celsius
2 radians != 2^\circ
2 degrees == 2^\circ
2\sqrt5 \text{ cm} != 2\sqrt5 \text{ m}
2\sqrt5 \text{ meters} == \sqrt{20} \text{ m}
5米 != 5千米
18 pupils == 18 students
€5 != $5
5 € != \$5
£5 == 5 pounds
£5 != 5 kg
5 dollars == $5
5 USD == $5
$5 != 5 cents
5¢ != $5
5 euros != 5 dollars
$5$ == 5 cents
5 km == $5$
$\$5$ != 5 cents
She sells 9 eggs and 2 buns and makes **$18** == 18 dollars
$12 == $12 per hour
$12 a day != $12 per hour
$12/hr == 12 dollars an hour
5% != $5
5% != 5 km
500% != 5
5 != 500%
200 percent != 2
100% == 1
150% == 1.5
25% == \frac14
2 a.m. != 2 p.m.
2 P.M. == 2pm
2:00 PM == 2 pm
14:00 == 2 pm
14:00 != 2 am
14:30 != 2:30
2:30 == 2:30 pm
02:30 == 2:30
2:30 am != 2:30 pm
2:30 \text{ p.m.} == \text{2:30 PM}
She leaves at 2:30 pm. == 14:30
2:30 pm or 3:30 pm != 2:30 pm
2 o'clock == 2:00
2 in the morning != 2 pm
noon == 12 pm
12 am != 12 pm
midnight == 12:00 am
1:10 != 2:20
10:00 != 11:00
1:02:03 != 2:04:06
2 == 2 pm
2 hours != 2 pm
2:4 == 1:2
10:15 == 2:3
3:10 == \frac{3}{10}
C) 7 == C
C. Paris == (C)
C: photosynthesis == C
\textbf{(C) } 7 == C
\text{(C)}\ \frac{1}{2} == C
**C**. -7 == C
(c) 7 == C
c == C
Option C == C
The correct option is (C). == C
C (7) == C
C - Paris == C
7 (C) == C
(A) Vitamin C == A
(C) 3 and 4 == C
(B) 7 != C
(C) or (D) != C
(C) 7 (D) 8 != C
(C) 7 or D != C
C, D != C
(C) is wrong != C
not (C) != C
A cat != A
C - 1 != C
(a) + b != a
C == (C) 7
7 == (C) 7
(C) 7.0 == C. 7
(C) 8 != (C) 7
(B) 7 != (C) 7
(C) 7 == 7
E != E. coli
b != a : b
e. coli != E. faecalis
\frac{2}{3} == 0.6666666666666666
2/3 == 0.666666666666667
-1/7 == -0.14285714285714285
100/3 == 33.333333333333336
1/30000 == 3.3333333333333335e-05
1.1 == 1.0999999999999999
0.1 == 0.10000000149011612
\sqrt{2} == 1.4142135623730951
\sqrt{3} != 1.4142135623730951
0.333333 != 0.3333333333333333
0.33333333333 != 0.3333333333333333
1/3 != 0.333333
1000000000/3 == 333333333.3333333
1/3 hours == 0.3333333333333333 hours
123456789012345.67 != 123456789012345.68
y - 2x = 1 == y = 2x + 1
2y = 4x + 2 == y = 2x + 1
x = \frac{y - 1}{2} == y = 2x + 1
y = 2x + 1 == 2x - y + 1 = 0
-2x + y - 1 = 0 == 2x - y + 1 = 0
y = 0.5x + 1.5 == x - 2y + 3 = 0
y - 3 = 2(x - 1) == y = 2x + 1
x^2 + y^2 - 25 = 0 == x^2 + y^2 = 25
xy = 1 == y = \frac{1}{x}
x - 5 = 0 == x = 5
x = 5 == 2x = 10
5 = x == x = 5
x = 5 cm == x = 5
x = 2 + 3 = 5 == x = 5
f(2) = 5 == y = 5
f(x) = 2x + 1 == f(x) = 1 + 2x
2x > 4 == x > 2
-2x > -4 != x > 2
2x + y + 1 = 0 != y = 2x + 1
2x = 5 != x = 5
y = 5 != x = 5
x^2 = 25 != x = 5
x = x != y = 2x + 1
b + A == A + b
2R != 2r
R != r
R - r != r - R
\pi R^2 != \pi r^2
(A, b) != (a, B)
aB != Ab
ny == NY
PARIS == Paris
-7, 3 == 3, -7
x = -7 or x = 3 == 3, -7
x_1 = -7, x_2 = 3 == x = 3, x = -7
-7 and 3 == 3; -7
\{-7, 3\} == 3, -7
The roots are 3 and -7. == 3, -7
3 != 3, -7
3, 3 != 3, -7
3, -7, 1 != 3, -7
2,000 and 1,000 == 1000, 2000
blue and red == red, blue
blue, red == \text{red, blue}
-7, 3 == x = 3, -7
4 m, 3 m != 3 km, 4 km
(3, 4), (1, 2) == (1, 2), (3, 4)
(2, 1), (3, 4) != (1, 2), (3, 4)
(-7, 3) != (3, -7)
[3, 1] != [1, 3]
y = 2, x = 1 == x = 1, y = 2
x = 2, y = 1 != x = 1, y = 2
1, 2 == x = 1, y = 2
2, 1 != x = 1, y = 2
"""


@pytest.mark.parametrize("line", PAIRS.strip().splitlines())
def test_answer_against_reference(line):
    answer, gold = line.replace(" != ", " == ").split(" == ")
    result = grade(f"<answer>{answer}</answer>", gold, reasoning_prefilled=False)
    assert (result.correct, result.grader_failed) == (" == " in line, False)


@pytest.mark.parametrize(
    ("completion", "correct"),
    [
        (r"The roots are $\boxed{4}$ and $\boxed{-7}$.", True),
        (r"$x = \boxed{-7}$ or $x = \boxed{4}$", True),
        (r"The discriminant is \boxed{121}, so \[ \boxed{x = 4} \quad \text{or} \quad \boxed{x = -7} \]", True),
        ("One factor gives \\boxed{4}.\n\nThe other gives \\boxed{-7}.", True),
        (r"First \boxed{4}, then \boxed{-7}. Together: \boxed{-7, 4}", True),
        (r"<answer>\boxed{4}, \boxed{-7}</answer>", True),
        ("<answer>4</answer>\n<answer>-7</answer>", True),
        (r"\boxed{-7}", False),
        (r"\boxed{4} and \boxed{7}", False),
        (r"\boxed{1}, \boxed{4} or \boxed{-7}", False),
        (r"\boxed{4} and \boxed{-7}. No: the answer is 5.", False),
        (r"<think>\boxed{4}</think>\boxed{-7}", False),
    ],
)
@pytest.mark.parametrize("gold", ["4, -7", r"So the roots are $\boxed{4}$ and $\boxed{-7}$."])
def test_a_list_needs_all_its_values_in_one_box_or_several(completion, gold, correct):
    assert grade(completion, gold, reasoning_prefilled=False).correct is correct


def test_only_boxes_side_by_side_make_the_reference_a_list():
    assert gold_answer(r"$x = \boxed{4}$ or $x = \boxed{-7}$", several=True) == "4, -7"
    assert gold_answer(r"The side is \boxed{4}, so the area is \boxed{16}.", several=True) == "16"
    assert not grade(r"\boxed{2}, \boxed{1}", "(1, 2)", reasoning_prefilled=False).correct


@pytest.mark.parametrize("opening", ["", "<think>Hm.</think>\n"])
@pytest.mark.parametrize(
    "mention",
    [
        "Reasoning ends at </think>",
        "Reasoning starts at <think>",
        "I wrote no <think> tag.",
        "The tags are `<think>` and `</think>`.",
        'It ends at "</think>".',
        "The pair <think>...</think> holds it.",
        "The pair is <think></think>",
        "Tags: <think>, </think>",
        "Done. </think> is the closing tag.",
        "```\n</think>\n<think>\n```",
    ],
)
def test_a_think_tag_that_is_only_mentioned_costs_no_answer(opening, mention):
    for reply in (f"<answer>18</answer>\n{mention}", f"{mention}\n<answer>18</answer>"):
        result = grade(opening + reply, "18", reasoning_prefilled=False)
        assert result.correct and result.formatted


@pytest.mark.parametrize(
    "prompt",
    [
        "<|im_start|>user\n<think><|im_end|>\n<|im_start|>assistant\n",
        "<|im_start|>assistant\nThe tag <think> is",
        "<|im_start|>assistant\n<think>\n\n</think>\n\nThe tag is <think>",
        "<|im_start|>user\nWhat is <think>?<|im_end|>\nAssistant:",
        "Explain the tag <think>\n",
    ],
)
def test_a_prompt_that_mentions_the_tag_has_not_opened_reasoning(prompt):
    assert not opens_reasoning(prompt)
