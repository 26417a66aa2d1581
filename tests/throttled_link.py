"""Under `two_hosts.sh`, profiles a step before and after the kernel slows one host's link."""

import os
import subprocess

from models import Plain, plain_microbatch

import optimus_fx
from optimus_fx import Parallel, Plan

batch, is_first = [plain_microbatch(0)] * 2, os.environ["RANK"] == "0"
compiled = optimus_fx.compile(Plain(), Plan(llm=Parallel(dp=2, pp=2), encoder=Parallel(pp=2)))
compiled.step(batch, profile=True)
if is_first:
    print(compiled.profile, "throttled", sep="\n")
    throttle = "tc qdisc add dev cable root tbf rate 100mbit burst 64kb latency 500ms"
    subprocess.run(throttle.split(), check=True)
compiled.step(batch, profile=True)
if is_first:
    print(compiled.profile)
