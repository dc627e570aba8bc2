"""Normalizing and scoring answers. jiwer and sacrebleu, given a whole corpus, are the oracles."""

import json
import random

import jiwer
import numpy as np
import pytest
import sacrebleu
from transformers.models.whisper.english_normalizer import EnglishTextNormalizer

from lowres.config.stage import EvalSpec
from lowres.data.predictions import with_columns
from lowres.files.text import json_line
from lowres.scoring.metrics import METRICS
from lowres.scoring.normalizers import NORMALIZERS, english_normalizer
from lowres.scoring.scorer import Scorer


def scored(pairs, **spec):
    scorer = Scorer(EvalSpec(metrics=list(METRICS), **spec))
    return scorer, [scorer.add({"reference": one, "prediction": other, "complete": True}) for one, other in pairs]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("-5, 1,000 and 2-3", "-5 1000 and 2 3"),
        (".5 -.5 5. (-5) \u22125 5 % wait...5 end.5", ".5 -.5 5 -5 -5 5% wait 5 end 5"),
        ("  It\u2019s it\u00b4s 1.5\u00a0kHz -- \uff21, well-known.", "it's it's 1.5 khz a well known"),
        ("1,5 1,2,3 \u20135 -$5 1,00,000 5%-10%", "1,5 1 2 3 -5 -$5 100000 5% 10%"),
        ("\u0661\u066b\u0665 1\u00bd 10\u00b2", "\u0661.\u0665 1 1\u20442 10 2"),
        ("STRASSE 'Straße'", "strasse strasse"),
        ("\u0130stanbul I\u0307zmir \u01f0 \u0390 e\u0301 \u00a8", "istanbul izmir \u01f0 \u0390 \u00e9"),
        ("soft\u00adhyphen \u200fשם\u200f नमस्ते।", "softhyphen שם नमस्ते"),
        ("我用iPhone\uff0c是-5度。'好'", "我 用 iphone 是 -5 度 好"),
        ("ｺｰﾋｰ、です 안녕 하세요", "コ ー ヒ ー で す 안녕 하세요"),
        ("ที่นี่ ดี", "ที่ นี่ ดี"),
    ],
)
def test_the_default_normalizer(text, words):
    assert NORMALIZERS["default"](text).words == words
    assert NORMALIZERS["default"](words).words == words


@pytest.mark.parametrize(
    ("reference", "answer", "wer", "cer", "edits"),
    [
        ("A dog barks.", "a dog  barks", 0, 0, (0, 0, 0)),
        ("a dog barks", "a fog barks now", 2 / 3, 5 / 11, (1, 0, 1)),
        ("a dog", "", 1, 1, (0, 2, 0)),
        ("...", "hm", 1, 2, (0, 0, 1)),
        ("-.5", ".5", 1, 1 / 3, (1, 0, 0)),
        ("你好\uff0c世界。", "你 好 世界", 0, 0, (0, 0, 0)),
        ("你好 世界", "你好\uff0c视界", 1 / 4, 1 / 4, (1, 0, 0)),
        ("打开 Wi Fi", "打开wi fi", 0, 0, (0, 0, 0)),
    ],
)
def test_a_rows_scores(reference, answer, wer, cer, edits):
    _, (row,) = scored([(reference, answer)])
    assert (row["wer"], row["cer"], row["exact_match"]) == pytest.approx((wer, cer, int(not wer)))
    assert (row["substitutions"], row["deletions"], row["insertions"]) == edits


def test_whispers_normalizer():
    text = "Mr. O'Neil won't pay twenty-five dollars [laughs] for the colour, um, grey."
    stock = EnglishTextNormalizer({"colour": "color", "grey": "gray"})(text).strip()
    assert NORMALIZERS["whisper-english"](text).words == stock == "mister 0 neil will not pay $25 for the color gray"
    assert english_normalizer().replacers == EnglishTextNormalizer({}).replacers


@pytest.mark.parametrize("normalizer", NORMALIZERS)
def test_corpus_and_row_scores_equal_the_libraries(normalizer):
    draw = random.Random(0)
    words = ["The", "cat,", "sat", "on", "twenty", "mats.", "Über", "it's", "-3.5", "colour"]
    references = [draw.choices(words, k=draw.randint(1, 12)) for _ in range(60)]
    pairs = [
        (" ".join(it), " ".join(word for kept in it for word in draw.choice([[kept]] * 6 + [[], words[:2], ["x"]])))
        for it in references
    ]
    scorer, rows = scored(pairs, normalizer=normalizer)
    said, heard = ([row[f"normalized_{name}"] for row in rows] for name in ("reference", "prediction"))
    assert scorer.scores(np.arange(60)) == pytest.approx(
        {
            "wer": jiwer.wer(said, heard),
            "cer": jiwer.cer(said, heard),
            "exact_match": np.mean(np.array(said) == heard),
            "bleu": sacrebleu.corpus_bleu(heard, [said]).score,
            "chrf": sacrebleu.corpus_chrf(heard, [said]).score,
        },
        rel=1e-12,
    )
    assert scorer.counts(np.arange(9))["deletions"] == jiwer.process_words(said[:9], heard[:9]).deletions > 0
    for row, reference, answer in zip(rows, said, heard, strict=True):
        assert row["bleu"] == sacrebleu.sentence_bleu(answer, [reference]).score
        assert row["chrf"] == sacrebleu.sentence_chrf(answer, [reference]).score


def test_the_interval_is_that_of_a_proportion():
    scorer, _ = scored([("yes", "no" if at % 5 == 0 else "yes") for at in range(400)])
    half = 1.96 * (0.2 * 0.8 / 400) ** 0.5
    intervals = scorer.intervals()
    assert intervals["wer"] == pytest.approx([0.2 - half, 0.2 + half], abs=0.005)
    assert intervals["exact_match"] == pytest.approx([0.8 - half, 0.8 + half], abs=0.005)


def test_a_saved_prediction_is_readable_and_loses_no_column():
    columns = {"row": "front", "manifest_row": 2, "format_version": 7, "note": "a\u2028b \udce9"}
    line = json_line(record := with_columns({"row": 1, "prediction": "你好"}, columns))
    assert "你好" in line
    assert [json.loads(it) for it in line.encode().decode().splitlines()] == [record]
    assert list(record.values()) == [1, "你好", *columns.values()]
