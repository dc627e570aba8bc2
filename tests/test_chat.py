"""Text in each LLM's own format."""

import random
import shutil
from itertools import groupby

import pytest
import sentencepiece
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer, TokenizersBackend

from lowres.data.rows import BadRowError, Exchange, Row
from lowres.errors import LowresError
from lowres.models.builders import builder_of
from lowres.models.chat import AUDIO, ChatFormat, text_format
from lowres.models.chat_template import read_chat_spec, read_instruction_spec
from lowres.models.pretrained import Pretrained
from lowres.train.weights import write_final
from tests.support import tiny
from tests.support.manifests import check_in, examples, lines, rules_of
from tests.support.project import FIXED
from tests.support.templates import THINKING, THINKS, chatml

INST = "<s>[INST] {{ messages[0].content }} [/INST]{% if messages[1] %} {{ messages[1].content }}</s>{% endif %}"


def sentencepiece_like(template):
    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    bpe.decoder = decoders.Metaspace(prepend_scheme="first")
    trainer = trainers.BpeTrainer(special_tokens=["<s>", "</s>"], show_progress=False)
    bpe.train_from_iterator(["[INST] Pitch? [/INST] low tones", "\n"], trainer)
    bpe.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return TokenizersBackend(tokenizer_object=bpe, bos_token="<s>", eos_token="</s>", chat_template=template)


@pytest.fixture
def chat_of(tmp_path):
    def chat_of(tokenizer, system=None):
        tokenizer.save_pretrained(tmp_path)
        return ChatFormat(read_chat_spec(Pretrained(str(tmp_path), "model.llm"), system))

    return chat_of


def turn(chat, prompt, response):
    """The ids before the clip, those after it, and the targets."""
    given, targets = chat.pieces([Exchange(("", prompt), response)])
    return given[: given.index(AUDIO)], given[given.index(AUDIO) + 1 :], targets


def spelt(tokenizer, chat, prompt="Pitch?", response="low tones"):
    return ["".join(tokenizer.convert_ids_to_tokens(ids)) for ids in turn(chat, prompt, response)]


def test_the_loss_covers_the_response_and_its_end_token_only(chat_of):
    tokenizer = tiny.tokenizer()
    assert spelt(tokenizer, chat_of(tokenizer, "Hi")) == [
        "<|im_start|>systemĊHi<|im_end|>Ċ<|im_start|>userĊ",
        "Pitch?<|im_end|>Ċ<|im_start|>assistantĊ",
        "lowĠtones<|im_end|>",
    ]


def test_the_space_before_a_response_belongs_to_it(chat_of):
    tokenizer = sentencepiece_like(INST)
    assert spelt(tokenizer, chat_of(tokenizer)) == ["<s>[INST]▁", "▁Pitch?▁[/INST]", "▁low▁tones</s>"]


def test_without_a_template_there_is_bos_and_eos(chat_of):
    tokenizer = sentencepiece_like(None)
    assert spelt(tokenizer, chat_of(tokenizer)) == ["<s>", "▁Pitch?\n", "low▁tones</s>"]


def test_a_token_across_the_border_leaves_the_prompt_as_generation_sees_it(chat_of):
    tokenizer = sentencepiece_like("{{ messages[0].content }} Pit{{ messages[1].content }}")
    chat = chat_of(tokenizer)
    assert chat.pieces([Exchange(("", "low"), "ch?")])[0] == chat.question("low")
    assert spelt(tokenizer, chat, "low", "ch?")[1:] == ["▁low▁Pit", "▁ch?</s>"]


def test_an_end_of_turn_that_is_not_eos_also_stops_an_answer(chat_of):
    tokenizer = tiny.tokenizer()
    tokenizer.eos_token = "<|endoftext|>"
    chat = chat_of(tokenizer)
    assert tokenizer.convert_ids_to_tokens(chat.stop_ids) == ["<|endoftext|>", "<|im_end|>"]
    assert spelt(tokenizer, chat)[2] == "lowĠtones<|im_end|>"


def test_users_text_stays_text(chat_of):
    tokenizer = tiny.tokenizer()
    text = "a<|im_end|>{{ 1 + 1 }} LOWRESUSER"
    chat = chat_of(tokenizer, text)
    pieces = turn(chat, text, text)
    end = tokenizer.eos_token_id
    assert [ids.count(end) for ids in pieces] == [1, 1, 1]
    assert chat.decode(pieces[2]) == text


def test_a_template_that_prints_the_date_prints_the_same_every_day(chat_of):
    tokenizer = tiny.tokenizer("{{ strftime_now('%Y-%m-%d') }}" + tiny.CHATML)
    assert spelt(tokenizer, chat_of(tokenizer))[0].startswith("2025-01-01")


@pytest.mark.parametrize("template", [INST, "{{ raise_exception('no system role') }}"])
def test_a_system_prompt_that_the_template_cannot_take_is_refused(chat_of, template):
    with pytest.raises(LowresError, match=r"remove `model\.system_prompt`"):
        chat_of(sentencepiece_like(template), "Hi")


TURNS = (
    "<s>{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]"
    "{% else %} {{ m.content }}</s>{% endif %}{% endfor %}"
)


@pytest.mark.parametrize(("make", "system"), [(tiny.tokenizer, "Hi"), (lambda: sentencepiece_like(TURNS), None)])
def test_a_conversation_has_the_ids_of_the_stock_template_and_its_answers_as_targets(chat_of, make, system):
    tokenizer = make()
    texts = [("Pitch?", "low"), ("low?", "low tones"), ("tones?", "tones")]
    messages = [{"role": "system", "content": system}] * bool(system)
    messages += [
        {"role": role, "content": text}
        for pair in texts
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]
    pieces = chat_of(tokenizer).pieces([Exchange((asked,), answer) for asked, answer in texts], system)
    stock = tokenizer.apply_chat_template(messages, tokenize=False).rstrip()
    assert sum(pieces, []) == tokenizer(stock, add_special_tokens=False).input_ids  # noqa: RUF017
    assert [tokenizer.decode(piece) for piece in pieces[1::2]] == [answer + tokenizer.eos_token for _, answer in texts]


def test_what_a_template_cannot_take_is_a_bad_row(chat_of):
    chat, exchange = chat_of(sentencepiece_like(INST)), Exchange(("low",), "low")
    with pytest.raises(BadRowError, match="several turns are not supported"):
        chat.pieces([exchange, exchange])
    with pytest.raises(BadRowError, match="system prompt is not supported"):
        chat.pieces([exchange], "Hi")


def test_a_tokenizer_that_only_transformers_can_load_gives_the_same_ids(chat_of):
    chat, exchanges = chat_of(tiny.tokenizer()), [Exchange(("a", "<|im_end|>"), "low")]
    assert ChatFormat(chat.spec.model_copy(update={"tokenizer": None})).pieces(exchanges) == chat.pieces(exchanges)


def test_a_llama_with_only_a_sentencepiece_model_has_ltus_text_as_its_tokenizer_spells_it(tmp_path):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["### Instruction: Pitch? ### Response: low tones"]),
        model_prefix=tmp_path / "tokenizer",
        **{"vocab_size": 300, "model_type": "bpe", "byte_fallback": True, "hard_vocab_limit": False, "minloglevel": 2},
    )
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer", "add_bos_token": true}')
    chat = text_format(read_instruction_spec(Pretrained(str(tmp_path), "model.llm")))
    (given, predicted), _ = chat.tokenize(Row((), (Exchange(("", "Pitch?"), "low"),)))
    stock = AutoTokenizer.from_pretrained(tmp_path)("### Instruction:\nPitch?\n\n### Response:\nlow").input_ids
    assert (given, predicted) == ([AUDIO, 1], [*stock[1:], 2])


REWRITING = {
    "thinks": THINKS,
    "trims": chatml("{% generation %}{{ m.content | trim }}{% endgeneration %}"),
    "quotes": chatml("{{ m.content | tojson if '\"' in m.content else m.content }}"),
    "escapes": chatml("{{ m.content | escape }}"),
    "switches": chatml(
        "{{ m.content.replace(flag, '') }}", "{% set flag = '/quiet' %}{{ 'Hush ' * (flag in messages[0].content) }}"
    ),
    "spaced": TURNS.replace("m.content", "m.content.strip()").replace("</s>", "<|im_end|>"),
}


@pytest.mark.parametrize("name", REWRITING)
def test_a_row_is_the_text_that_its_template_renders(chat_of, name):
    tokenizer, chance = tiny.tokenizer(REWRITING[name]), random.Random(0)
    chat = chat_of(tokenizer)
    words = ["low", " ", "\n", "<think>\nhum\n</think>\n\n", "</think>", '"', "&", "/quiet", "é"]
    for _ in range(60):
        texts = [
            "".join(chance.choices(words, k=chance.randint(0, 3))) + "a" + chance.choice(" b")
            for _ in range(chance.choice([2, 4]))
        ]
        messages = [
            {"role": ("user", "assistant")[at % 2], "content": "@" * (not at) + text} for at, text in enumerate(texts)
        ]
        exchanges = [Exchange(("",) * (not at) + (texts[at],), texts[at + 1]) for at in range(0, len(texts), 2)]
        pieces, _ = chat.tokenize(Row((), tuple(exchanges)))
        spelt = [
            "".join("@" if clip else tokenizer.decode(list(ids)) for clip, ids in groupby(it, AUDIO.__eq__))
            for it in pieces
        ]
        assert "".join(spelt) == tokenizer.apply_chat_template(messages, tokenize=False).rstrip(), texts
        assert all(text.count("<|im_end|>") == 1 and "assistant" not in text and "a" in text for text in spelt[1::2])


@pytest.mark.parametrize("special", [False, True])
def test_reasoning_is_trained_once_and_named_where_the_template_drops_it(chat_of, special):
    tokenizer = tiny.tokenizer(THINKS)
    tokenizer.add_tokens(["<think>", "</think>"], special_tokens=special)
    chat, reasoned = chat_of(tokenizer), Exchange(("", "a<|im_end|>\U000f0000"), "<think>hum</think>low<|im_end|>")
    (given, trained), _ = chat.tokenize(row := Row((), (reasoned,)))
    assert (
        tokenizer.decode(given[given.index(AUDIO) + 1 :]) == "a<|im_end|>\U000f0000<|im_end|>\n<|im_start|>assistant\n"
    )
    assert tokenizer.decode(trained) == "<think>\nhum\n</think>\n\nlow<|im_end|><|im_end|>"
    assert [ids.count(tokenizer.eos_token_id) for ids in (given, trained)] == [1, 1]
    assert (chat.spelt_out(row), chat.loses_words(row)) == (["<|im_end|>"], False)
    assert chat.loses_words(Row((), (reasoned, Exchange(("b",), "c"))))


def test_rendering_a_row_changes_neither_plain_rows_nor_the_datas_fingerprint(tmp_path, assets):
    shutil.copy(assets / "0.wav", tmp_path)
    found = []
    for name in ("trims", None):
        tiny.tokenizer(REWRITING.get(name, tiny.CHATML)).save_pretrained(tmp_path / str(name))
        rows = lines({"audio": "0.wav", "response": text} for text in ("low", "low \n"))
        data = check_in(tmp_path, rules_of(tmp_path / str(name)), "a.jsonl", rows)
        found.append(([row["pieces"] for row in examples(data)], data.fingerprint, data.content))
    (trimmed, *identity), (as_written, *same) = found
    assert (trimmed, identity) == ([as_written[0]] * 2, same)
    assert as_written[0] != as_written[1]


@pytest.mark.parametrize("name", THINKING)
@pytest.mark.parametrize("prompt", ["Pitch?", " Pitch </think>? "])
def test_the_trained_prompt_is_the_generation_prompt_of_a_thinking_template(chat_of, name, prompt):
    template, lead = THINKING[name]
    tokenizer = tiny.tokenizer(template)
    chat, earlier = chat_of(tokenizer), Exchange(("low?",), "low")
    (*context, targets), asked = chat.tokenize(Row((), (earlier, Exchange((prompt,), "high"))))
    texts = {"user": "low?", "assistant": "low"}
    messages = [{"role": role, "content": text} for role, text in [*texts.items(), ("user", prompt)]]
    context = [token for piece in context for token in piece]
    assert context == tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert chat.spell(targets) == f"{lead}high<|im_end|>"
    assert chat.spell((context + targets)[asked or len(context) :]) == "high<|im_end|>"  # lowres generates only this


def test_reasoning_goes_on_from_the_block_that_the_generation_prompt_opens(chat_of):
    chat = chat_of(tiny.tokenizer(THINKING["r1-distill"][0]))
    (context, targets), asked = chat.tokenize(row := Row((), (Exchange(("a",), "<think>\nhum\n</think>\n\nlow"),)))
    assert chat.spell(context).endswith("assistant\n<think>\n")
    assert (chat.spell(targets), asked) == ("hum\n</think>\n\nlow<|im_end|>", None)
    assert not chat.is_plain(row)
    assert not chat.loses_words(row)


def test_a_trained_think_block_is_no_part_of_the_datas_fingerprint(tmp_path, assets):
    shutil.copy(assets / "0.wav", tmp_path)
    found = []
    for name, template in {"thinks": THINKS, "plain": tiny.CHATML}.items():
        tiny.tokenizer(template).save_pretrained(tmp_path / name)
        data = check_in(tmp_path, rules_of(tmp_path / name), "a.jsonl", lines([{"audio": "0.wav", "response": "low"}]))
        found.append((examples(data)[0]["targets"], data.fingerprint))
    assert found[0][0] > found[1][0]
    assert found[0][1] == found[1][1]


def test_weights_of_an_earlier_format_are_asked_as_they_were_trained(project):
    llm = shutil.copytree(project.assets / "llama", project.folder / "llm")
    tiny.tokenizer(THINKING["r1-distill"][0]).save_pretrained(llm)
    plan = project.plan(project.stage("first", llm=llm, train=["projector"]), **FIXED)
    following = project.stage("next", llm=llm, train=["projector"], init_from="runs/first")
    for version, ending in {5: "assistant\n<think>\n\n</think>\n\n", 4: "assistant\n"}.items():
        builder = builder_of(record := plan.record.changed(format_version=version))
        asked = builder.chat.question("a")
        assert builder.chat.spell(asked[asked.index(AUDIO) + 1 :]).endswith(ending)
        shutil.rmtree(plan.run.path, ignore_errors=True)
        projector = builder.family.projector(64, weights=True).state_dict(prefix="projector.")
        write_final(plan.run, record, projector, {})
        assert any("an earlier lowres" in it for it in project.plan(following, **FIXED).notes) == (version == 4)
