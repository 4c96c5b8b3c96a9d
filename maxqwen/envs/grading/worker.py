"""The symbolic grader's process: reads `[gold, answer, tolerance, seconds]` lines, and answers true, false or null.

It is run as a file and imports nothing from maxqwen. It ends when its input closes.
"""

import contextlib
import dataclasses
import functools
import json
import logging
import os
import resource
import signal
import sys
import warnings
from typing import Any, NoReturn

_MEMORY_BYTES = 2 * 1024**3
_DIGITS = 40
_GRACE_SECONDS = 20


class _OutOfTime(BaseException):
    """Not an Exception, because sympy and math-verify swallow those."""


def _out_of_time(*_: object) -> NoReturn:
    raise _OutOfTime


def _parse(latex: str) -> Any:
    import math_verify

    # Units are already gone. Left on, that step would also take the t from 18t.
    steps = dataclasses.replace(math_verify.LatexExtractionConfig().normalization_config, units=False)
    parsed = math_verify.parse(
        f"\\boxed{{{latex}}}",
        [math_verify.LatexExtractionConfig(boxed_match_priority=0, normalization_config=steps)],
        fallback_mode="no_fallback",
        extraction_mode="first_match",
        parsing_timeout=None,
    )
    return parsed[0] if parsed else None


def _keep_letter_case() -> None:
    """math-verify has no option for its parser's, and would take R - r for 0."""
    from latex2sympy2_extended.latex2sympy2 import ConversionConfig
    from math_verify import parser

    config = ConversionConfig(lowercase_symbols=False)
    parser.latex2sympy = functools.partial(parser.latex2sympy, conversion_config=config)


def _exact(expression: Any) -> Any:
    import sympy

    return expression.xreplace({each: sympy.Rational(str(each)) for each in expression.atoms(sympy.Float)}).doit()


def _rearranges(gold: Any, answer: Any) -> bool:
    """Whether two equations or inequalities, with all terms on one side, are multiples of each other."""
    import sympy

    pair = (gold, answer)
    if not all(isinstance(each, sympy.Rel) and isinstance(each.lhs, sympy.Expr) for each in pair):
        return False
    signs = {each.rel_op.replace(">", "<") for each in pair}
    if len(signs) > 1 or not all(isinstance(each.rhs, sympy.Expr) for each in pair):
        return False
    first, second = (_exact(each.lhs - each.rhs) * (-1 if ">" in each.rel_op else 1) for each in pair)
    if signs == {"=="}:  # Only an equation may be multiplied by a denominator, whose sign is not known.
        first, second = (sympy.numer(sympy.together(each)) for each in (first, second))
    ratio = sympy.cancel(first / second)
    is_constant = first.free_symbols and ratio.is_number and ratio.is_finite
    return bool(is_constant and (ratio.is_positive or (signs == {"=="} and ratio != 0)))


def _constants_differ(gold: Any, answer: Any, tolerance: float) -> bool:
    """math-verify rounds to six decimals, which would let 0 pass for any tiny value, and 1.414214 for a root."""
    import sympy

    if not all(isinstance(side, sympy.Expr) and side.is_number and side.is_finite for side in (gold, answer)):
        return False
    gold = _exact(gold)
    answer = _exact(answer)
    size = abs(sympy.N(gold, _DIGITS))
    gap = abs(sympy.N(gold - answer, _DIGITS))
    return bool(gap > (size * max(tolerance, 10.0**-_DIGITS) if size else sympy.Float(10) ** -100))


def _compare(gold_latex: str, answer_latex: str, tolerance: float = 0) -> bool | None:
    import math_verify
    import sympy

    gold = _parse(gold_latex)
    answer = _parse(answer_latex)
    if gold is None:
        return None
    if answer is None:
        return False
    with contextlib.suppress(Exception):  # Sides that sympy cannot divide, such as matrices, may still be equal.
        if _rearranges(gold, answer):
            return True
    if tolerance and isinstance(answer, sympy.Expr) and answer.is_number and answer.is_finite:
        return not _constants_differ(gold, answer, tolerance)
    equal = math_verify.verify(gold, answer, timeout_seconds=None, raise_on_error=True)
    return bool(equal) and not _constants_differ(gold, answer, tolerance)


def _compare_within(gold: str, answer: str, tolerance: float, seconds: float) -> bool | None:
    signal.alarm(_GRACE_SECONDS)  # Ends this process if it is stuck in C code and its parent is gone.
    try:
        try:
            signal.setitimer(signal.ITIMER_PROF, seconds, 0.1)  # Repeats, in case a bare `except` swallows one.
            return _compare(gold, answer, tolerance)
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
            signal.alarm(0)
    except (Exception, _OutOfTime):
        return None


def _serve() -> None:
    replies = os.dup(1)
    os.dup2(2, 1)  # Whatever a library prints must not be taken for a reply.
    logging.disable()
    warnings.simplefilter("ignore")
    signal.signal(signal.SIGPROF, _out_of_time)
    _keep_letter_case()
    _compare(r"\frac{\sqrt{8}}{2} + (x + 1)^2", r"x^2 + 2x + 1 + \sqrt{2}")  # Imports, before any deadline runs.
    with contextlib.suppress(ValueError, OSError):  # Not every system has this limit.
        resource.setrlimit(resource.RLIMIT_AS, (_MEMORY_BYTES, _MEMORY_BYTES))
    with contextlib.suppress(BrokenPipeError):
        os.write(replies, b"true\n")
        for line in sys.stdin:
            os.write(replies, json.dumps(_compare_within(*json.loads(line))).encode() + b"\n")


if __name__ == "__main__":
    _serve()
