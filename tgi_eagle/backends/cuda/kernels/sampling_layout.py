"""The words that the host and the sampling kernels exchange."""

import triton.language as tl

# The columns of `settings`, a line of int64 words for each sequence. First, whole numbers.
IS_DEFERRED = tl.constexpr(0)  # its rows are left untouched, to be sampled later
SAMPLES = tl.constexpr(1)
TRUNCATES = tl.constexpr(2)
PENALIZES = tl.constexpr(3)
SEED_KEY = tl.constexpr(4)
TOP_K = tl.constexpr(5)  # 0: all
TOP_N = tl.constexpr(6)
MIN_LENGTH = tl.constexpr(7)  # no stop id is chosen at an earlier position
# Then the bounds of its four parts of `history`, which follow each other and may be empty.
BIASES_START = tl.constexpr(8)  # a word for each token: its id, above the bits of a float32
COUNTS_START = tl.constexpr(9)  # a word for each token, in order of id; see `COUNT_BITS`
STOP_IDS_START = tl.constexpr(10)
BITMASK_START = tl.constexpr(11)  # a grammar's, with a bit set for each token that is allowed
HISTORY_END = tl.constexpr(12)
# Then the bits of float64 numbers.
INVERSE_TEMPERATURE = tl.constexpr(13)
MAX_GAP = tl.constexpr(14)  # -log(min_p), or else `ANY_GAP`
TOP_P = tl.constexpr(15)
TYPICAL_P = tl.constexpr(16)
REPETITION_PENALTY = tl.constexpr(17)
TGI_FREQUENCY_PENALTY = tl.constexpr(18)
FREQUENCY_PENALTY = tl.constexpr(19)
PRESENCE_PENALTY = tl.constexpr(20)
SETTINGS = 21

# A token's gap is how far its log-probability lies below the likeliest token's.
ANY_GAP = tl.constexpr(3.4028234663852886e38)  # the largest float32

# A word of counts has three fields of this width. From the top: the token's id, how often it stands
# in the prompt and answer together, and how often in the answer.
COUNT_BITS = tl.constexpr(21)

# A line of `choices` holds pairs of a token and its log-probability: the chosen one, then the
# likeliest in order. Both numbers of an unused pair are -1.
MAX_TOP_N = 20  # as many as OpenAI's API gives
CHOICE_WIDTH = 2 * (1 + MAX_TOP_N)
