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
    if problem.dtype.name == "bfloat16":
        raise TypeError("dtype bfloat16 runs only on a GPU; on the CPU, convert to float32")
    cpu = host_target(get_num_threads())
    rival, obstacle = (None, None) if device == "cpu" else (gpu, None) if gpu else _calibrated_gpu()
    return _plan(problem, kernel, [cpu, rival] if rival else [cpu], False, obstacle)


def plan_on(problem: Problem, cpu: Target) -> Plan:
    """For a thread count that need not be the current one."""
    return _plan(problem, None, [cpu], False)


def _calibrated_gpu() -> tuple[Gpu | None, str | None]:
    """And what keeps host arrays from it. They never start CUDA, which would leave a later fork without it."""
    own = own_calibration()
    if not (own and own.gpu):
        return None, None
    if not cuda.is_started():
        return own.gpu.spec, "CUDA has not started in this process; a call with device='cuda' starts it"
    if reason := cuda.why_unavailable():
        return own.gpu.spec, reason
    return cuda.current().gpu if own.gpu.covers(cuda.current().gpu) else None, None


def _plan(
    problem: Problem, named: str | None, targets: list[Target | Gpu], resident: bool, gpu_obstacle: str | None = None
) -> Plan:
    candidates, sources = [], []
    for target in targets:
        kernels = OPERATIONS[problem.operation].kernels_on("cuda" if isinstance(target, Gpu) else "cpu")
        obstacle = gpu_obstacle if isinstance(target, Gpu) else None
        price = partial(_priced, problem, target, resident, obstacle)
        priced, source = State.cache.found((problem, target, resident, obstacle), partial(price, kernels))
        candidates += priced
        sources.append(source)
        for kernel, plain in zip(kernels, priced, strict=True):
            if named and named.startswith(f"{kernel.name}["):
                tuned = kernel if plain.rejected else kernel.tuned(named, problem, target)
                candidates += [] if plain.rejected else price([tuned])[0]
                named = tuned.name
    return make_plan(problem, candidates, named, get_num_threads(), " and ".join(sources))


def _priced(
    problem: Problem, target: Target | Gpu, resident: bool, obstacle: str | None, kernels: list[Kernel]
) -> tuple[list[Candidate], str]:
    """And where the rates come from. On a GPU the host's call counts too, and the copies that host arrays need."""
    own, host = own_calibration(), {}
    if isinstance(target, Target):
        rates, source = State.cache.found(target, lambda: cpu_rates(own, target.threads))
    else:
        rates, source = gpu_rates(own, target, [plain_name(kernel.name) for kernel in kernels])
        moved = problem.inputs[: len(problem.inputs) - problem.constants], problem.outputs
        uploads, downloads = ([spec.nbytes for spec in specs if spec.shape and not resident] for specs in moved)
        host = costs(host_work(uploads, downloads), rates[HOST])
        if sum(uploads + downloads) > target.memory_bytes:
            obstacle = "the arrays do not fit the GPU's memory"
        if own and own.gpu and own.gpu.covers(target):
            kernels = [own.gpu.as_tuned(kernel, problem, target) for kernel in kernels]
    return [Candidate.priced(kernel, problem, target, rates, host, obstacle) for kernel in kernels], source
