"""torch's operators as nodes, other than the plain elementwise ones, with a module for each subject.

A rule takes the `Site` of the call, and then the operator's own arguments. It gives nodes, or raises `Unsupported`.
"""

from perflab.torch.rules import attention, convs, copies, formulas, norms, pools, products, reductions, resizing
from perflab.torch.rules.site import Rule

_SUBJECTS = attention, convs, copies, formulas, norms, pools, products, reductions, resizing
# By the operator's name, or by that and its overload's.
RULES: dict[str, Rule] = {name: rule for subject in _SUBJECTS for name, rule in subject.RULES.items()}
