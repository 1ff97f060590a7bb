"""A user's script. It adds an application to a running server, and prints what handles answer."""

import json

import ray
from pydantic import BaseModel
from ray import serve

from tokenloom import (
    InvalidRequestError,
    LinearRouter,
    Operator,
    OperatorRegistry,
    Pipeline,
    build_app,
)


class Words(BaseModel):
    text: str


class Shout(Operator):
    input_schema = output_schema = Words

    def run(self, inp):
        return {"text": inp.text.upper()}


@OperatorRegistry.register(name="shout")
class ShoutPipeline(Pipeline):
    def __init__(self):
        super().__init__([Shout()], LinearRouter(1))


ray.init(log_to_driver=False)
app = build_app({"integration": "sagemaker", "endpoints": [{"task": "shout"}]})
own = serve.run(app, name="script", route_prefix="/script")
tasks = serve.get_app_handle("multitask")
story = tasks.options(stream=True).stream.remote({"topic": "owls"}, endpoint="story")
answers = {
    "shout": own.infer.remote(Words(text="hello")).result().text,
    "labels": tasks.infer.remote({"sequences": "Great!"}, endpoint="sentiment").result().labels,
    "story": [token for chunk in story for token in chunk.token_ids],
}
try:
    tasks.infer.remote({"images": __file__}, endpoint="images").result()
except InvalidRequestError as error:
    answers["path"] = str(error)
print("ANSWERS", json.dumps(answers))
