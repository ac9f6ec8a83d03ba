"""A module for each notebook, with its experiment and its class, which has a method for each figure."""

from perflab.lab.compare_runs import CompareRuns
from perflab.lab.conv_dispatch import ConvDispatch
from perflab.lab.depthwise import Depthwise
from perflab.lab.device_crossover import DeviceCrossover
from perflab.lab.fusion import Fusion
from perflab.lab.inside_a_kernel import InsideAKernel
from perflab.lab.launch_bounds import LaunchBounds
from perflab.lab.loop_schedules import LoopSchedules
from perflab.lab.trilinear import Trilinear
from perflab.lab.whole_model import WholeModel
from perflab.lab.why_slow import WhySlow
from perflab.lab.your_operation import YourOperation

__all__ = [
    "CompareRuns",
    "ConvDispatch",
    "Depthwise",
    "DeviceCrossover",
    "Fusion",
    "InsideAKernel",
    "LaunchBounds",
    "LoopSchedules",
    "Trilinear",
    "WholeModel",
    "WhySlow",
    "YourOperation",
]
