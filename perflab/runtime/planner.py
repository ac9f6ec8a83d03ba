"""From a problem to a plan: which devices are asked, and at what rates."""

from functools import partial

from perflab.backends.cpu.host import has_feature, host_target, is_arm
from perflab.backends.cuda import device as cuda
from perflab.backends.cuda.work import HOST, host_work
from perflab.core.errors import InputError
from perflab.core.kernel import Kernel, plain_name
from perflab.core.operation import OPERATIONS
from perflab.core.problem import Problem
from perflab.core.target import Gpu, Target
from perflab.dispatch.plan import Candidate, Plan, make_plan
from perflab.dispatch.rates import costs, cpu_rates, gpu_rates
from perflab.runtime.state import State, get_num_threads, own_calibration

DEVICES = "cpu", "cuda"


def check_device(device: object) -> None:
    if device not in (None, *DEVICES):
        raise InputError(f"device must be 'cpu' or 'cuda', got {device!r}")


def plan_for(
    problem: Problem,
    kernel: str | None = None,
    device: str | None = None,
    resident: bool = False,
    gpu: Gpu | None = None,
) -> Plan:
    """`resident` says that the arrays are on the GPU. `gpu` plans for that one, in place of this machine's."""
    check_device(device)
    if device is None and kernel is not None:
        device = next(
            (k.device for k in OPERATIONS[problem.operation].kernels if plain_name(k.name) == plain_name(kernel)), None
        )
    if device == "cuda" or (resident and device is None):
        return _plan(problem, kernel, [gpu or cuda.current().gpu], resident)
    if problem.dtype.name == "float16" and not (is_arm() or has_feature("f16c")):
        raise TypeError("dtype float16 needs a processor that can convert it (F16C on x86)")
    cpu = host_target(get_num_threads())
    rival = None if device == "cpu" else gpu or _gpu_worth_asking(problem, cpu)
    return _plan(problem, kernel, [cpu, rival] if rival else [cpu], False)


def plan_on(problem: Problem, cpu: Target) -> Plan:
    """For a thread count that need not be the current one."""
    return _plan(problem, None, [cpu], False)


def _gpu_worth_asking(problem: Problem, cpu: Target) -> Gpu | None:
    """The calibrated GPU, if it is still there. Starting one takes a second, so that waits until it would win."""
    own = own_calibration()
    if not (own and own.gpu):
        return None
    if _plan(problem, None, [cpu, own.gpu.spec], False).device == "cpu":
        return own.gpu.spec
    return None if cuda.why_unavailable() or not own.gpu.covers(cuda.current().gpu) else cuda.current().gpu


def _plan(problem: Problem, named: str | None, targets: list[Target | Gpu], resident: bool) -> Plan:
    candidates, sources = [], []
    for target in targets:
        kernels = OPERATIONS[problem.operation].kernels_on("cuda" if isinstance(target, Gpu) else "cpu")
        price = partial(_priced, problem, target, resident)
        priced, source = State.cache.found((problem, target, resident), partial(price, kernels))
        candidates += priced
        sources.append(source)
        for kernel, plain in zip(kernels, priced, strict=True):
            if named and named.startswith(f"{kernel.name}["):
                tuned = kernel if plain.rejected else kernel.tuned(named, problem, target)
                candidates += [] if plain.rejected else price([tuned])[0]
                named = tuned.name
    return make_plan(problem, candidates, named, get_num_threads(), " and ".join(sources))


def _priced(
    problem: Problem, target: Target | Gpu, resident: bool, kernels: list[Kernel]
) -> tuple[list[Candidate], str]:
    """And where the rates come from. On a GPU the host's call counts too, and the copies that host arrays need."""
    own, host, obstacle = own_calibration(), {}, None
    if isinstance(target, Target):
        rates, source = State.cache.found(target, lambda: cpu_rates(own, target.threads))
    else:
        rates, source = gpu_rates(own, target, [plain_name(kernel.name) for kernel in kernels])
        moved = problem.inputs[: len(problem.inputs) - problem.constants], problem.outputs
        uploads, downloads = ([spec.nbytes for spec in specs if spec.shape and not resident] for specs in moved)
        host = costs(host_work(uploads, downloads), rates[HOST])
        obstacle = "the arrays do not fit the GPU's memory" if sum(uploads + downloads) > target.memory_bytes else None
    return [Candidate.priced(kernel, problem, target, rates, host, obstacle) for kernel in kernels], source
