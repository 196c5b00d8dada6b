"""An MLA layer in one call: from queries, a latent cache and the up-projections to the output."""

from pagefold.mla._attention import attention
from pagefold.mla._plan import Plan, plan

__all__ = ["Plan", "attention", "plan"]
