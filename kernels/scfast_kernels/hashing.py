"""The 32-bit hash behind dropout masks and sampling noise: Chris Wellons' lowbias32."""

import numpy as np

from scfast_kernels.jit import Int, scalar

FIRST_MULTIPLIER = 0x7FEB352D
SECOND_MULTIPLIER = 0x846CA68B
_WORD_MASK = np.uint64(0xFFFFFFFF)


@scalar
def hash_key(key: Int, salt: Int) -> Int:
    """The hash of `key + salt` modulo 2^32, as `scfast.models.noise` computes it on tensors."""
    word = (np.uint64(key) + np.uint64(salt)) & _WORD_MASK
    word = (word ^ (word >> np.uint64(16))) * np.uint64(FIRST_MULTIPLIER) & _WORD_MASK
    word = (word ^ (word >> np.uint64(15))) * np.uint64(SECOND_MULTIPLIER) & _WORD_MASK
    return np.uint32(word ^ (word >> np.uint64(16)))
