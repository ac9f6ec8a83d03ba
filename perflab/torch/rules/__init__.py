"""torch's operators as nodes, other than its elementwise ones, with a module for each subject.

A rule takes the `Site` of the call, and then the operator's own arguments. It gives nodes, or raises `Unsupported`.
"""

from perflab.torch.rules import convs, copies, norms, pools, products, resizing
from perflab.torch.rules.site import Rule

# By the operator's name, or by that and its overload's.
RULES: dict[str, Rule] = {
    name: rule for subject in (convs, copies, norms, pools, products, resizing) for name, rule in subject.RULES.items()
}
