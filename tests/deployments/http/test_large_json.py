import asyncio
from unittest.mock import AsyncMock, Mock

import numpy as np
import orjson
import pytest

from deployments.http.responses import json_response, read_json
from deployments.json_bodies import MAX_BRACKETS, MAX_COMMAS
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


@pytest.mark.parametrize(
    ("item", "most", "limit"),
    [([], MAX_BRACKETS - 1, MAX_BRACKETS), (1, MAX_COMMAS + 1, MAX_COMMAS)],
)
def test_a_body_that_would_take_long_to_parse_is_refused(item, most, limit):
    def read(count):
        request = Mock(body=AsyncMock(return_value=orjson.dumps([item] * count)))
        return len(asyncio.run(read_json(request)))

    assert read(most) == most
    with pytest.raises(InvalidRequestError, match=f"the limit is {limit}"):
        read(most + 1)
