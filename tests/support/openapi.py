"""Sends what the API page fills in, for every route of a server's OpenAPI document."""

import io
from urllib.parse import quote

from PIL import Image


def run_examples(http):
    """Asserts that each works. Returns the models that each "METHOD path" was tried with."""
    paths = http.get("/openapi.json").json()["paths"]
    operations = [(m.upper(), path, op) for path in paths for m, op in paths[path].items()]
    # Ids come from the replies to POST, and are of no use after DELETE.
    operations.sort(key=lambda operation: ["POST", "GET", "DELETE"].index(operation[0]))
    ids, tried = {}, {}
    for method, path, operation in operations:
        for url, arguments, model in _requests(path, operation, ids):
            reply = http.request(method, url, **arguments)
            assert reply.status_code == 200, f"{method} {url} {arguments}: {reply.text}"
            tried.setdefault(f"{method} {path}", []).append(model)
            if method == "POST" and reply.json().get("object") == "response":
                ids["response_id"] = reply.json()["id"]
            elif method == "POST" and reply.json().get("session_ids"):
                ids["session_id"] = reply.json()["session_ids"][0]
    assert len(tried) == len(operations)
    return tried


def _requests(path, operation, ids):
    content = operation.get("requestBody", {}).get("content", {})
    if "multipart/form-data" in content:  # A page cannot fill in a file, so its user chooses one.
        [field] = content["multipart/form-data"]["schema"]["required"]
        Image.new("RGB", (8, 8)).save(file := io.BytesIO(), "PNG")
        return [(path, {"files": {field: file.getvalue()}}, None)]
    if described := content.get("application/json"):
        bodies = _values(described) or described["schema"]["examples"]
        return [(path, {"json": body}, body.get("model")) for body in bodies]
    match operation.get("parameters", []):
        case []:
            return [(path, {}, None)]
        case [{"in": "query", "name": name} as parameter]:
            return [(path, {"params": {name: value}}, value) for value in _values(parameter)]
        case [{"name": name, "description": _}] if name in ids:
            return [(path.format(**ids), {}, None)]
        case [{"name": name} as parameter]:
            return [(path.format(**{name: quote(v, safe="")}), {}, v) for v in _values(parameter)]


def _values(described):
    return [example["value"] for example in described.get("examples", {}).values()]
