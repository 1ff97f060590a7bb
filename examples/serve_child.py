"""tokenloom as a child inside your own Ray Serve application, behind routes of your own.

serve run examples.serve_child:build [model=MODEL]
curl 'localhost:8000/answer?question=Why+is+the+sky+blue'
curl -N 'localhost:8000/stream?question=Why+is+the+sky+blue'
"""

from fastapi import FastAPI, HTTPException
from fastapi.responses import StreamingResponse
from ray import serve

import tokenloom

api = FastAPI()


def request_for(question):
    return {"messages": [{"role": "user", "content": question}], "max_new_tokens": 60}


@serve.deployment(max_ongoing_requests=100, ray_actor_options={"num_cpus": 0})
@serve.ingress(api)
class HelpDesk:
    def __init__(self, llm):
        self.llm = llm

    @api.get("/answer")
    async def answer(self, question: str):
        try:
            output = await self.llm.infer.remote(request_for(question))
        except tokenloom.InvalidRequestError as error:
            raise HTTPException(400, "The question is too long.") from error
        return {"answer": output.generations[0].text}

    @api.get("/stream")
    async def stream(self, question: str):
        chunks = self.llm.options(stream=True).stream.remote(request_for(question))
        texts = (chunk.generations[0].text async for chunk in chunks)
        return StreamingResponse(texts, media_type="text/plain")


def build(args):
    model = args.get("model", "hf:HuggingFaceTB/SmolLM2-360M-Instruct")
    llm = tokenloom.build_child({"endpoints": [{"task": "text_generation", "model": model}]})
    return HelpDesk.bind(llm)
