import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from odc import UsageError
from odc.data import Prompt
from odc.objectives import REWARDS, Answer
from odc.objectives.maths import is_right

RIGHT = [
    ("5 and 6 make 11.\n#### 72\nAnd 3 more.", "72"),
    ("#### 3\nNo, wait.\n#### $1,234.50 in 2 days", "1234.5"),
    ("#### Solution\nIt is 4, then 9.", 9),
    ("#### 1. Add them\nSo $\\boxed{18}$, after 3 days.", "She has 9 * 2 = <<9*2=18>>18.\n#### 18"),
    ("\\boxed{1} or rather \\boxed{\\dfrac{3}{4}}", "0.75"),
    ("\\boxed{-\\frac12}", -0.5),
    ("\\boxed{x = 10{,}000 \\text{ dollars}}", "10,000"),
    ("\\boxed{\\$5}", "5.00"),
    ("\\boxed{2 \\sqrt{3}}", "Hence $\\boxed{2\\sqrt{3}}$."),
    ("\\boxed{\\text{Paris}}", "Paris"),
    ("\\boxed{unfinished, but it is 7", "7"),
    ("She pays 3, then 1,000,000.", 1000000),
    ("It falls to \N{MINUS SIGN}4 degrees", "-4"),
    ("a loss: -$20", "-20"),
    ("about .5", "1/2"),
    ("That is 2/6 of it", "1/3"),
    ("**25%**", "25"),
    ("0.00001", 1e-05),
    ("\\boxed{\\sqrt{12}}", "2\\sqrt{3}"),
    ("\\boxed{(x+1)^2}", "x^2 + 2x + 1"),
    ("\\boxed{2\\frac{1}{2}}", "2.5"),
    ("It is -5/2.", "-2 \\frac12"),
    ("\\boxed{18\\ \\text{dollars}}", "18"),
    ("It is 72.", "She sold 48 + 24 = 72 clips.\n#### 72!!!"),
    ("\\boxed{5\\text{ m}}", "5"),
    ("9", "9 \\text{ cm}^2"),
    ("To answer this, start from the 16 eggs. She sells 9, and makes $18.", "18"),
    ("\\boxed{\\mathbf{60}\\,\\text{km/h}}", "60"),
    ("\\boxed{5\\text{ m^2}}", "5"),
    ("+0", 0),
    ("It goes from 3 to +5.", "5"),
    ("\\boxed{a + xy +5}", "5 + a + xy"),
    *((f"#### {each}", each) for each in ("2\\sqrt{3}", "3\\pi", "(1, 2)", "10:30")),
]
WRONG = [
    ("Answer: She has 16 eggs, and makes 18 dollars.", "16"),
    ("\\boxed{listen}", "silent"),
    ("", "0"),
    ("no idea", "0"),
    ("72\n#### 27", "72"),
    ("\\boxed{27} 72", "72"),
    ("72, or 27", "72"),
    ("-5", "5"),
    ("172", "72"),
    ("7.2", "72"),
    ("0.333", "1/3"),
    ("1/0", "1"),
    ("\\boxed{2\\sqrt{3}}", "2"),
    ("\\boxed{2x}", "2"),
    ("\\boxed{2 or 3}", "2"),
    ("\\boxed{5\\text{ or 6}}", "5"),
    ("\\boxed{5 \\text{ (or maybe 6)}}", "5"),
    ("3 +5", "5"),
    ("\\boxed{}", "0"),
    ("\\boxed{2\\frac{1}{2}}", "10.5"),
    ("\\boxed{5!}", "5"),
    ("\\boxed{\\text{Rome}}", "\\text{Paris}"),
    ("9" * 5000, "9"),
]


@pytest.mark.parametrize(("text", "truth"), RIGHT)
def test_right_answers(text, truth):
    assert is_right(text, truth)


@pytest.mark.parametrize(("text", "truth"), WRONG, ids=lambda value: value[:20])
def test_wrong_answers(text, truth):
    assert not is_right(text, truth)


@given(
    st.lists(st.sampled_from([*"019-+.,/ e${}\n\N{ARABIC-INDIC DIGIT ONE}", "\\boxed{", "\\frac", "####"]))
)
def test_nothing_before_a_final_box_matters_and_no_text_raises(pieces):
    text = "".join(pieces)
    is_right(text, text)
    assert is_right(text + "\\boxed{12}", 12)


SOLUTION = "She has five apples, and buys three more of them, so that in the end there are"


@pytest.mark.parametrize(
    "truth", [None, True, " ", float("nan"), ["8"], '[""]', '{"answer": 8}', f"{SOLUTION} 8."], ids=repr
)
def test_a_ground_truth_that_no_answer_can_equal_is_refused(truth):
    with pytest.raises(UsageError, match=r"data\.columns\.ground_truth"):
        REWARDS.create("math").check(Prompt(np.zeros(1), {"ground_truth": truth}), Digits())


@pytest.mark.parametrize("truth", [0, 0.5, "New York", f"{SOLUTION}\n#### 8", " + ".join(["\\sin x"] * 20)])
def test_other_ground_truths_are_accepted(truth):
    REWARDS.create("math").check(Prompt(np.zeros(1), {"ground_truth": truth}), Digits())


@pytest.mark.parametrize(
    ("truth", "right", "wrong"),
    [
        ('["7"]', "7", "8"),
        ("['7']", "7.0", "8"),
        ("[7]", "7", "8"),
        ('"7"', "7", "8"),
        ('["7", "seven"]', "seven", "8"),
        (r'["\\frac{1}{2}"]', "0.5", "2"),
        (r'["\frac{1}{2}"]', "0.5", "2"),
        ("[1, 2]", "[1,2]", "1"),
    ],
)
def test_a_ground_truth_written_as_a_list_of_accepted_answers(truth, right, wrong):
    REWARDS.create("math").check(Prompt(np.zeros(1), {"ground_truth": truth}), Digits())
    assert is_right(f"So \\boxed{{{right}}}", truth)
    assert not is_right(f"So \\boxed{{{wrong}}}", truth)


class Digits:
    def decode(self, ids):
        return "".join(map(str, ids))


def test_an_answer_that_was_cut_off_is_wrong_unless_asked():
    answer = Answer(Prompt(np.zeros(1), {"ground_truth": "42"}), np.array([4, 2]), True, Digits())
    assert REWARDS.create("math")(answer) == 0
    assert REWARDS.create({"type": "math", "score_cut_off": True})(answer) == 1
