"""A user's module, which a Serve config names as its import_path."""

from pydantic import BaseModel

from tokenloom import LinearRouter, Operator, OperatorRegistry, Pipeline, build_app

__all__ = ["build_app"]


class Topic(BaseModel):
    topic: str
    tokens: int = 6
    streaming: bool = False


class Story(BaseModel):
    token_ids: list[int]


class Ask(Operator):
    input_schema = Topic

    def run(self, inp):
        if inp.topic == "bug":
            raise KeyError("a secret")
        prompt = f"About {inp.topic}:"
        return {"prompt": prompt, "max_new_tokens": inp.tokens, "streaming": inp.streaming}


class Tell(Operator):
    output_schema = Story

    def run(self, output):
        return {"token_ids": output.generations[0].token_ids}


@OperatorRegistry.register(name="story")
class StoryPipeline(Pipeline):
    def __init__(self, model_path):
        writer = Pipeline.create("text_generation", model_path, force_max_tokens=True)
        super().__init__([Ask(), writer, Tell()], LinearRouter(3))
