"""What every back end serves, and where kernels must take care of float32."""

MAX_KEY_DIM = 576
MAX_VALUE_DIM = 512
MAX_LENGTH = 2**30  # keys of a request, and tokens or requests of a step: the difference of two positions fits int32
MAX_PAGES = 2**31 - 1  # or rows of a ragged cache: GPU kernels number them in int32
MAX_TREE_TOKENS = 64
SHARING_KEYS = 2**18  # two requests with room for this many keys may gain by sharing them, whatever the geometry
# GPU kernels sum at most this many keys in one accumulator: tensor cores drop what is below 2^-25 of a sum.
RUN_KEYS = 2**14
LEAST_BIASED_LSE = -(2.0**17)  # below it a bias has masked all of a row, whose weights a float32 LSE cannot give back
SMALLEST_RATE = 1e-12  # a scale above this stays positive beside an FP8 scale, so the top product is the top score
LARGEST_RATE = 2.0**96  # beyond it and its reciprocal, a product that counts may lie outside float32
