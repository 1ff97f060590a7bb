import json

import pytest

from tokenloom import (
    InvalidRequestError,
    LinearRouter,
    Operator,
    OperatorRegistry,
    Pipeline,
    PipelineConfig,
    TextGenerationPipeline,
)


class Multiply(Operator):
    def __init__(self, factor):
        self.factor = factor

    def run(self, value):
        return value * self.factor


@OperatorRegistry.register(name="Scale-Up", alias=["times"])
class Scale(Pipeline):
    def __init__(self, factor=2):
        super().__init__([Multiply(factor)], LinearRouter(1))


def test_a_registered_pipeline_is_a_task():
    assert Pipeline.create("scale_up")(4) == 8
    assert Pipeline.create("times", factor=3)(4) == 12
    with pytest.raises(InvalidRequestError, match="did you mean 'factor'"):
        Pipeline.create("times", factr=3)
    with pytest.raises(InvalidRequestError, match="takes no model_path"):
        Pipeline.create("times", "some/model")


@pytest.mark.parametrize("name", ["qa", "times"])
def test_a_name_cannot_be_taken_twice(name):
    with pytest.raises(ValueError, match=f"'{name}' is taken"):
        OperatorRegistry.register(name=name)(type("Other", (Scale,), {}))


def test_import_tasks_are_refused():
    with pytest.raises(InvalidRequestError, match=r"'import:' tasks.*OperatorRegistry\.register"):
        Pipeline.create("import:my_module.py")


def test_a_config_is_read_in_every_form(tmp_path):
    config = Scale(5).to_config()
    assert config == PipelineConfig(task="scale_up", kwargs={"factor": 5})
    text = config.model_dump_json()
    assert json.loads(text)["version"] == 1
    (tmp_path / "config.json").write_text(text)
    for form in (config, text, json.loads(text), tmp_path / "config.json"):
        assert Pipeline.from_config(form, factor=7)(1) == 5


def test_deepsparses_config_loads(tiny_llama):
    stored = {
        "task": "text-generation",
        "model_path": str(tiny_llama),
        "engine_type": "deepsparse",
        "batch_size": 1,
        "num_cores": None,
        "scheduler": "async",
        "input_shapes": None,
        "alias": None,
        "middlewares": None,
        "kwargs": {"sequence_length": 64},
    }
    with Pipeline.from_config(json.dumps(stored)) as pipeline:
        assert (pipeline.sequence_length, pipeline.engine_type) == (64, "deepsparse")


def test_generation_has_a_config_however_it_was_made(tiny_llama):
    with (
        TextGenerationPipeline(tiny_llama, sequence_length=32, num_cores=1) as first,
        Pipeline.from_config(first.to_config().model_dump_json()) as second,
    ):
        assert second.to_config() == first.to_config()
        assert second.sequence_length == 32
        assert second("a", max_new_tokens=4).generations == first("a", max_new_tokens=4).generations


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"task": "times", "model_pth": "x"}, "did you mean 'model_path'"),
        ({"task": "times", "version": 2, "novel": 1}, "version is 2.*upgrade"),
        ("missing.json", "file 'missing.json' cannot be read"),
        ('{"task": ', "cannot be read as JSON"),
    ],
)
def test_a_bad_config_names_the_cause(config, message):
    with pytest.raises(InvalidRequestError, match=message):
        Pipeline.from_config(config)


def test_a_pipeline_that_is_no_task_has_no_config():
    with pytest.raises(ValueError, match="is not a task"):
        Pipeline([Multiply(2)], LinearRouter(1)).to_config()
