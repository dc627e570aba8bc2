"""Text in each LLM's own format."""

import pytest
import sentencepiece
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer, TokenizersBackend

from lowres.data.rows import BadRowError, Exchange, Row
from lowres.errors import LowresError
from lowres.models.chat import AUDIO, ChatFormat, text_format
from lowres.models.chat_template import read_chat_spec, read_instruction_spec
from lowres.models.pretrained import Pretrained
from tests.support import tiny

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
