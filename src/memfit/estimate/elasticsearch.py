"""What Elasticsearch reserves for a deployed model, by the arithmetic in its source.

The size per deployment is that of the parameters and buffers. The size per allocation is the true peak of one
request, where eland adds up every allocation that the request makes.
"""

import math

from memfit.memory.sizes import GIB, MIB

_PROCESS_BYTES = 240 * MIB
_NATIVE_CODE_BYTES = 30 * MIB  # once on each node that runs any model
_SYSTEM_BYTES = 200 * MIB
_DEFAULT_PERCENT = 30  # xpack.ml.max_machine_memory_percent
# On a dedicated ML node the JVM takes 40% of the first 16 GiB and 10% of the rest, up to 31 GiB.
_JVM_KNEE_BYTES, _JVM_MOST_BYTES = 16 * GIB, 31 * GIB


def reserved_bytes(stored_bytes: int, deployment_bytes: int, allocation_bytes: int, allocations: int) -> int:
    if allocations == 0:
        return 0
    floor = _PROCESS_BYTES + 2 * stored_bytes
    return max(floor, deployment_bytes + allocation_bytes * allocations + stored_bytes)


def node_bytes(reserved: int) -> tuple[int, int]:
    """The node that leaves that much for models: by default, and with use_auto_machine_memory_percent."""
    needed = reserved + _NATIVE_CODE_BYTES
    outside_jvm = needed + _SYSTEM_BYTES
    below_knee = min(outside_jvm, 0.6 * _JVM_KNEE_BYTES)
    jvm = min(below_knee * 0.4 / 0.6 + (outside_jvm - below_knee) * 0.1 / 0.9, _JVM_MOST_BYTES)
    automatic = max(GIB, outside_jvm + jvm, needed / 0.9)
    return math.ceil(needed * 100 / _DEFAULT_PERCENT), math.ceil(automatic)
