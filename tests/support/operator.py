"""What the tests of both real engines do as an operator would."""

from pydoc_data.topics import topics

from support.check import check_command

FORESEEN = ("index", "backend", "written_by_kvq", "reason", "attended_by_kvq", "attention_reason")


def assert_as_checked(status, *arguments):
    """Returns all that `kvq check` said."""
    outcome = check_command(*arguments)
    for foreseen, layer in zip(outcome["layers"], status["layers"], strict=True):
        assert [foreseen[name] for name in FORESEEN] == [layer[name] for name in FORESEEN]
        assert foreseen["is_shaped"] == bool(layer["steps"])
    return outcome


def send_ordinary_text(server, prompts=8):
    for text in sorted(text for text in topics.values() if len(text) > 400)[:prompts]:
        body = {"prompt": text[:400], "max_tokens": 2}
        status, reply = server.request("/v1/completions", body, key="secret")
        assert status == 200, reply
