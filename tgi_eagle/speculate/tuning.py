"""The tuned constants of speculation, each with its reason. None of them can change an answer.

A `_RATE` is the weight that a moving average gives to the newest value.
"""

# Tree search

# A child is accepted when it is the target's argmax, with or without noise. The draft's favourite
# is that more often than its own probability says, so its logits are multiplied by this. It was
# fitted to the shipped draft; under `auto`, calibration corrects what is left for any other.
SHARPNESS = 1.8
MAX_CHILDREN = 8  # of a node; later ranks are hardly ever accepted
MAX_EXPANDED = 4  # nodes of a level, since a CPU runs that many rows at about the cost of one
MIN_EXPANDED_PROB = (
    0.15  # a level costs a draft pass, which an unlikely node's children don't repay
)
MAX_DEVICE_LEVELS = 8  # a GPU cannot stop early, so it pays for every level in every step
DEVICE_TREE_SIZES = (1, 2, 3, 5, 7, 15)  # each has its own graphs, and for EAGLE more levels

# A language model as the draft, whose every level costs a good part of a step

SELF_SHARPNESS = 2.8  # fitted as above; the target's own copy errs only where two logits are close
MIN_LEVEL_PROB = 0.7  # that the target reaches a level, unless the planner has measured its cost
MIN_NODE_SHARE = 0.4  # of that, for a node to join the level, since its row is not free
SELF_AGREEMENT = 0.88  # how often the copy's first guess is right, until it has been measured
SMALL_MODEL_AGREEMENT = 0.72  # the same for a smaller model of the family
SELF_MIN_SPEED_UP = 1.15  # a smaller promise does not repay the copy's memory

# Prompt lookup

LOOKUP_MAX_MATCH = 12  # tokens; a longer match is no surer
LOOKUP_CANDIDATES = 8  # the latest places that are compared, which bounds the time a token
LOOKUP_EVEN_MATCH = 3.0  # at first, a match of this length is taken to go on half of the time
LOOKUP_PRIOR_TRIALS = 8  # the weight of that guess, so that a few misses don't end lookup
LOOKUP_MEMORY = 400  # trials, after which older ones fade, since traffic changes
LOOKUP_MIN_PROB = 0.05  # a chain is cut where it would hardly ever be selected
# A chain that promises this many times what the draft's best few nodes do leaves it nothing to add.
LOOKUP_SUFFICES = 2
LOOKUP_SUFFICES_NODES = 4

# Calibration

CALIBRATION_BINS = 8  # by claimed probability; few, so that each fills quickly
CALIBRATION_PRIOR = 2.0  # tokens' worth of trust in the draft's own figure
CALIBRATION_DECAY = 0.99  # a bin remembers about a hundred guesses, since traffic changes
CALIBRATION_MIN_CLAIM = 1e-3  # added to each claim, so that a bin never divides by next to nothing
MAX_PROB = 0.98  # no guess is certain, so even a sure chain loses value with depth
AGREEMENT_WEIGHT = 0.5  # draft and lookup are far from independent, so the second counts half

# Step costs

COST_RATIO_LIMITS = (0.5, 1.5)  # of observed to predicted time; one stall must not count for much
COST_STALE_STEPS = 40  # the time of a size that has not come up for longer is no longer trusted
COST_SETTLED_VISITS = 6  # until then, a size that was stale takes all the blame for an error
# After that, the error is shared. The machine's pace changes most often, so it takes the most.
COST_PACE_RATE = 0.1
COST_SIZE_RATE = 0.05
COST_KEY_RATE = 0.05

# Cost probes: steps without trees and with larger trees, in turn, which time other sizes

PROBE_INTERVAL = 47  # steps; about 2% of them, and a prime, so as not to beat with other periods
PROBE_MIN_EXTRA_NODES = 2
PROBE_SEQUENCES_PER_EXTRA_NODE = 4  # in a large batch, two more rows would be lost in the noise
PROBE_REPEAT_RATIO = 0.85  # one that takes less of its predicted time has found a wrong estimate

# The planner

MAX_DRAFTED = 15  # nodes from the draft, whose later ones seldom pay; lookup may add more
SPARE_NODES = 2  # drafted beyond the usual best size, so that there is a choice
FIRST_CHILD_PROB = 0.6  # of a usual draft; until it is measured, the node of rank r gets this / r
MIN_GAIN = 0.08  # tokens a sequence; a smaller gain is more often an error of measurement
PROB_RATE = 0.1  # for the mean probability of the draft's nodes, by rank
SPEED_UP_RATE = 0.05  # slower, since a step's count of tokens is noisy

# The draft's cost and back-off

DRAFT_COST_GUESS = 0.1  # of a plain step, until it has been measured
DRAFT_COST_RATE = 0.1
DRAFT_RETIMING_RATE = 0.5  # while it is backed off, its times are seldom taken
DRAFT_COST_MAX_RATIO = 2  # of observed to predicted time; one stall must not count for much
DRAFT_BACKOFF_STEPS = 16  # for each sequence, since a larger batch's try costs more and tells more
MAX_PENDING_TOKENS = 64  # an idle draft then catches up, which bounds the aux states that wait

# Failures

FAILED_REQUESTS_TO_PAUSE = 3  # with no good tree in between; fewer may be the requests' own fault
PAUSE_STEPS = 1000  # some seconds, in which a shortage of memory can pass
