"""Images reach the prompt in their places, whatever the template makes of a message's parts."""

import pytest

from operators.generation.settings import GenerationSettings
from operators.generation.text.chat_template import Chat
from operators.generation.text.tokenizer import PromptTokenizer
from operators.interface.errors import FieldError
from tests.support.images import part_of, user
from tests.support.vision_models import random_image, save_tiny_vision_model

PARTS = "{% for p in m.content %}{{ '(<image>)' if p.type == 'image' else p.text }}{% endfor %}"
EITHER = f"{{% if m.content is string %}}{{{{ m.content }}}}{{% else %}}{PARTS}{{% endif %}}"
USERS_ONLY = EITHER.replace("p.type == 'image'", "p.type == 'image' and m.role == 'user'")
WIDE, TALL = (part_of(random_image(*size), detail="auto") for size in ((60, 20), (20, 60)))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return str(save_tiny_vision_model(tmp_path_factory.mktemp("m"), "idefics3"))


def prompt_of(folder, content, messages, order="messages"):
    """The text, with the name of each image in its place."""
    template = f"{{% for m in {order} %}}{{{{ m.role }}}}:{content};{{% endfor %}}"
    tokenizer = PromptTokenizer(GenerationSettings(chat_template=template).prepare(folder))
    encoded = tokenizer.encode_request([Chat(messages)], None)
    [tokens], text, start = encoded.prompts, "", 0
    for image in encoded.images[0]:
        is_tall = "<row_2_col_1>" in tokenizer.decode(tokens[image.start : image.stop])
        text += tokenizer.decode(tokens[start : image.start]) + ("TALL" if is_tall else "WIDE")
        start = image.stop
    return text + tokenizer.decode(tokens[start:])


@pytest.mark.parametrize("content", [EITHER, PARTS, USERS_ONLY])
def test_every_role_keeps_its_texts_and_images(folder, content):
    messages = [user("a", WIDE) | {"role": "system"}, {"role": "user", "content": "b"}]
    messages += {"role": "assistant", "content": "c"}, user(TALL, "d")
    assert prompt_of(folder, content, messages) == "system:a(WIDE);user:b;assistant:c;user:(TALL)d;"


def test_a_template_for_text_alone_gets_bare_placeholders(folder):
    assert prompt_of(folder, "{{ m.content }}", [user("a", WIDE, TALL)]) == "user:aWIDETALL;"


def test_an_image_moves_with_its_message(folder):
    messages = [user(WIDE) | {"role": "system"}, user(TALL)]
    assert prompt_of(folder, EITHER, messages, "messages[::-1]") == "user:(TALL);system:(WIDE);"


def test_a_template_that_repeats_an_image_is_refused(folder):
    with pytest.raises(FieldError, match="has 1 images, but the model's chat template writes 2"):
        prompt_of(folder, EITHER * 2, [user(WIDE)])
