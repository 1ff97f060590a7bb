"""What a server's processes take beside the model's weights and KV."""

import re
from pathlib import Path

import psutil

from operators.models.cache import cache_root

_MAPPING = re.compile(r"^(?=[0-9a-f]+-[0-9a-f]+ )", re.MULTILINE)
_LEAST_KV_KB = 64 * 1024  # No heap of malloc's is larger.


def beside_weights_and_kv_gb(pid: int) -> float:
    """The PSS of a process and its descendants."""
    parent = psutil.Process(pid)
    return sum(own_gb(process.pid) for process in (parent, *parent.children(recursive=True)))


def own_gb(pid: int) -> float:
    """The PSS of one process."""
    total = 0
    for mapping in _MAPPING.split(Path(f"/proc/{pid}/smaps").read_text())[1:]:
        head, *lines = mapping.splitlines()
        facts = {name: values for name, *values in map(str.split, lines)}
        is_weights = str(cache_root()) in head
        # KV pages are the one large mapping that is unreserved and asks for huge pages.
        is_kv = {"nr", "hg"} <= set(facts["VmFlags:"]) and int(facts["Size:"][0]) > _LEAST_KV_KB
        total += 0 if is_weights or is_kv else int(facts["Pss:"][0])
    return total * 1024 / 1e9
