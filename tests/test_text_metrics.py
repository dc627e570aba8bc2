"""WER, CER and exact match."""

import pytest

from lowres.tasks.text_metrics import normalised, score_answer


def test_normalisation():
    assert normalised("-5, 1,000 and 2-3") == "-5 1000 and 2 3"
    assert (
        normalised("  It\u2019s 1.5\u00a0kHz -- \uff21, well-known. STRASSE 'Straße' 何。")
        == "it's 1.5 khz a well known strasse strasse 何"
    )


@pytest.mark.parametrize(
    ("reference", "answer", "expected"),
    [
        ("A dog barks.", "a dog  barks", [(0, 3), (0, 11), (1, 1)]),
        ("a dog barks", "dog parks now", [(3, 3), (7, 11), (0, 1)]),
        ("a dog", "", [(2, 2), (5, 5), (0, 1)]),
        ("...", "hm", [(1, 0), (2, 0), (0, 1)]),
    ],
)
def test_edits_and_lengths(reference, answer, expected):
    assert score_answer(reference, answer) == dict(zip(("wer", "cer", "exact_match"), expected, strict=True))
