"""Each kind of record gives the tokens that a server would see, and the rest is counted."""

import json

import pytest
import transformers
from tokenizers import decoders, processors

from kvq_plugin.sources import text

TEMPLATE = (
    "{% if tools %}<tools>{{ tools | tojson }}{% endif %}"
    "{% for m in messages %}<{{ m.role }}>"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}"
    "{% for call in m.tool_calls %}<call>{{ call.function | tojson }}{% endfor %}"
    "{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{{ opening }}{% endif %}"
)
ASK, REPLY = {"role": "user", "content": "Q?"}, {"role": "assistant", "content": "A."}
EXCHANGE = "<user>Q?<assistant>A."
FUNCTION = {"name": "go", "parameters": {"properties": {"Zone": {}, "zone": {}, "At": {}}}}
TOOLS = [{"type": "function", "function": FUNCTION}]
CALL = {"name": "go", "arguments": '{"Zone":"é"}'}
CALLED = '<assistant><call>{"name": "go", "arguments": {"Zone": "é"}}'
WITH_TOOLS = f"<tools>{json.dumps(TOOLS)}<user>Q?{CALLED}<tool>7<assistant>"
TOOL_CHAT = [
    ASK,
    {"role": "assistant", "content": None, "tool_calls": [{"id": "1", "function": CALL}]},
    {"role": "tool", "tool_call_id": "1", "content": "7"},
]


@pytest.fixture
def tokenizer(tiny_model):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_model)
    tokenizer.chat_template = TEMPLATE
    tokenizer.backend_tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


@pytest.fixture
def save(tmp_path):
    def save(*records):
        (tmp_path / "data").write_text("".join(json.dumps(one) + "\n" for one in records))
        return tmp_path / "data"

    return save


def prompts(path, tokenizer):
    return [tokenizer.decode(one) for one in text.sequences(path, tokenizer, 999)]


def batch(url, **body):
    return {"custom_id": "1", "method": "POST", "url": url, "body": {"model": "m", **body}}


def sharegpt(*turns):
    return [{"from": role, "value": value} for role, value in turns]


SERVED = {
    "chat": ({"messages": [ASK, REPLY]}, EXCHANGE),
    "a bare chat": ([ASK, REPLY], EXCHANGE),
    "an open question": ({"Messages": [{"Role": "User", "Content": "Q?"}]}, "<user>Q?<assistant>"),
    "a chat as a string": ({"messages": json.dumps([ASK, REPLY])}, EXCHANGE),
    "tools": ({"messages": TOOL_CHAT, "tools": TOOLS}, WITH_TOOLS),
    "legacy functions": (
        {
            "functions": [FUNCTION],
            "messages": [
                ASK,
                {"role": "assistant", "function_call": CALL},
                {"role": "function", "name": "go", "content": "7"},
            ],
        },
        WITH_TOOLS,
    ),
    "reasoning": (
        {"messages": [ASK, REPLY | {"reasoning_content": "Hm"}, ASK, REPLY | {"reasoning": "So"}]},
        "<user>Q?<assistant><think>Hm</think>A.<user>Q?<assistant><think>So</think>A.",
    ),
    "developer": (
        {"messages": [{"role": "developer", "content": "S"}, ASK, REPLY]},
        f"<system>S{EXCHANGE}",
    ),
    "content parts": (
        {"messages": [ASK | {"content": [{"type": "text", "text": one} for one in "ab"]}, REPLY]},
        "<user>a\nb<assistant>A.",
    ),
    "parts": (
        {"messages": [{"role": "user", "parts": ["Q?"]},
                      {"role": "model", "parts": [{"text": "A."}]}]},
        EXCHANGE,
    ),
    "batch chat": (
        batch("/v1/chat/completions", messages=[ASK], chat_template_kwargs={"opening": "!"}),
        "<user>Q?<assistant>!",
    ),
    "batch after a reply": (
        batch("/v1/chat/completions", messages=[ASK, REPLY]),
        f"{EXCHANGE}<assistant>",
    ),
    "batch that continues": (
        batch("/v1/chat/completions", messages=[ASK, REPLY], continue_final_message=True),
        EXCHANGE,
    ),
    "options cannot replace the template": (
        {"messages": [ASK, REPLY], "chat_template_kwargs": {"chat_template": "x", "tokenize": 1}},
        EXCHANGE,
    ),
    "batch completions": (batch("/v1/completions", prompt=["a", "b"]), "a", "b"),
    "batch embeddings": (batch("/v1/embeddings", input="a"), "a"),
    "batch responses": (
        batch("/v1/responses", input="Q?", instructions="S"),
        "<system>S<user>Q?<assistant>",
    ),
    "sharegpt": ({"id": "c", "conversations": sharegpt(("human", "Q?"), ("gpt", "A."))}, EXCHANGE),
    "sharegpt tools": (
        {
            "conversations": sharegpt(
                ("human", "Q?"), ("function_call", json.dumps(CALL)), ("observation", "7")
            ),
            "tools": json.dumps([FUNCTION]),
        },
        WITH_TOOLS,
    ),
    "alpaca": ({"instruction": "Q?", "input": "", "output": "A."}, EXCHANGE),
    "alpaca in full": (
        {"system": "S", "history": [["Q?", "A."]],
         "instruction": "Add", "input": "1 1", "output": 2},
        f"<system>S{EXCHANGE}<user>Add\n\n1 1<assistant>2",
    ),
    "completion": ({"prompt": "1+1=", "completion": " 2"}, "1+1= 2"),
    "chat completion": ({"prompt": [ASK], "completion": [REPLY]}, EXCHANGE),
    "nulls": ({"messages": None, "prompt": float("nan"), "text": "a"}, "a"),
    "half a surrogate pair": ({"text": "a\ud83d"}, "a?"),
}  # fmt: skip


@pytest.mark.parametrize("name", SERVED)
def test_a_record_gives_what_a_server_would_see(tokenizer, save, name):
    record, *expected = SERVED[name]
    path = save(record, record)
    assert prompts(path, tokenizer) == expected * 2
    assert text.omissions(path, tokenizer) == []


def test_special_tokens_are_added_where_a_server_adds_them(tokenizer, save):
    tokenizer.add_special_tokens({"bos_token": "<s>"})
    bos = tokenizer.bos_token_id
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", bos)]
    )
    assert prompts(save({"text": "a"}, [ASK, REPLY]), tokenizer) == ["<s>a", EXCHANGE]
    tokenizer.chat_template = "<s>" + TEMPLATE
    assert prompts(save({"messages": [ASK, REPLY]}), tokenizer) == [f"<s>{EXCHANGE}"]
    path = save({"prompt": [5, 6, 7, 8]}, {"prompt": [[1], [2]]}, {"input_ids": [bos, 3]})
    assert list(text.sequences(path, tokenizer, 3)) == [[5, 6, 7], [bos, 8], [1], [2], [bos, 3]]


def test_a_template_that_reads_only_parts_gets_parts(tokenizer, save):
    tokenizer.chat_template = (
        "{% for m in messages %}{% for part in m.content %}[{{ part.text }}]"
        "{% endfor %}{% endfor %}"
    )
    path = save({"messages": [ASK | {"content": ["a", "b"]}, REPLY]})
    assert prompts(path, tokenizer) == ["[a][b][A.]"]


def test_what_is_left_out_is_counted(tokenizer, save):
    parts = [
        {"type": "text", "text": "Q?"},
        {"type": "image_url", "image_url": {"url": "a.png"}},
        {"type": "input_audio", "input_audio": {}},
        {"inlineData": {"mimeType": "video/mp4"}},
        {"type": "file", "file": {}},
    ]
    bad_call = {"role": "assistant", "tool_calls": [{"function": CALL | {"arguments": "{"}}]}
    path = save(
        {"messages": [ASK | {"content": parts}, REPLY], "images": ["b.png", "c.png"]},
        {"prompt": [256]},
        {"question": "a"},
        {"messages": [ASK, bad_call]},
        {"prompt": [1, -1]},
        {"text": ""},
        {"prompt": "a", "answer": "b", "score": 3},
    )
    assert prompts(path, tokenizer) == [EXCHANGE, "a"]
    assert text.omissions(path, tokenizer) == [
        "Left out 4 records that kvq cannot use "
        "(line 2 has token id 256, but the model's tokenizer has 256 tokens).",
        "Left out 1 record with no text.",
        "Left out 3 images because kvq calibrates on text only.",
        "Left out 1 audio clip because kvq calibrates on text only.",
        "Left out 1 video because kvq calibrates on text only.",
        'Left out 1 message part of a type that kvq does not read ("file").',
        'Left out 1 text field that kvq does not read ("answer").',
    ]


def test_what_the_template_drops_is_counted(tokenizer, save):
    tokenizer.chat_template = (
        "{% for m in messages if m.role != 'tool' %}"
        "{{ m.content.split('</think>')[-1] | tojson }}{% endfor %}"
    )
    thoughts = [REPLY | {"reasoning": "Hm"}, REPLY | {"content": '<think>So</think>"A."'}]
    path = save({"messages": TOOL_CHAT + thoughts, "tools": TOOLS * 3})
    assert text.omissions(path, tokenizer) == [
        "Left out 3 tool definitions that the model's chat template drops.",
        "Left out 1 tool call that the model's chat template drops.",
        "Left out 2 reasoning traces that the model's chat template drops.",
        'Left out 1 message that the model\'s chat template drops (role "tool").',
    ]


def test_a_refused_conversation_is_counted_and_a_refused_file_is_an_error(tokenizer, save):
    tokenizer.chat_template = "{{ raise_exception('no tools') if tools else messages[0].content }}"
    refused = {"messages": [ASK], "tools": TOOLS}
    path = save({"messages": [ASK]}, refused)
    assert prompts(path, tokenizer) == ["Q?"]
    (sentence,) = text.omissions(path, tokenizer)
    assert sentence.startswith("Left out 1 conversation that the model's chat template refuses")
    with pytest.raises(ValueError, match=r"data: line 1 is refused by .* template: no tools"):
        prompts(save(refused), tokenizer)


def test_without_a_template_a_chat_is_plain_text_and_that_is_said(tokenizer, save):
    tokenizer.chat_template = None
    path = save({"messages": TOOL_CHAT})
    call = CALLED.partition("<call>")[2]
    assert prompts(path, tokenizer) == [f"User: Q?\n\nAssistant: {call}\n\nTool: 7"]
    assert text.omissions(path, tokenizer) == [
        "Read 1 conversation as plain text, because the model has no chat template."
    ]
