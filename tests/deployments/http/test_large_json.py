import asyncio
from unittest.mock import AsyncMock, Mock

import numpy as np
import orjson
import pytest

from deployments.http.responses import MAX_BRACKETS, json_response, read_json
from operators.errors import InvalidRequestError


def test_large_arrays_are_sent_in_pieces_that_join_to_the_same_json():
    async def pieces():
        return [piece async for piece in json_response(content).body_iterator]

    values = np.random.default_rng(0).normal(size=600_000).astype(np.float32)
    arrays = [values, values.reshape(6, -1), values[:3], values[0]]
    content = {"before": "\0", "arrays": arrays, "after": 1}
    sent = asyncio.run(pieces())
    assert b"".join(sent) == orjson.dumps(content, option=orjson.OPT_SERIALIZE_NUMPY)
    assert max(map(len, sent)) < 1_500_000


def test_only_generation_limits_a_bodys_lists():
    request = Mock(body=AsyncMock(return_value=orjson.dumps([[]] * MAX_BRACKETS)))
    assert len(asyncio.run(read_json(request))) == MAX_BRACKETS
    with pytest.raises(InvalidRequestError, match="the limit is 500000"):
        asyncio.run(read_json(request, is_generation=True))
