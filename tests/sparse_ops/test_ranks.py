import subprocess

from helpers import launcher

PROGRAM = """
import atexit, weakref
from torch import distributed
from samebits.sparse_ops.parallel.ranks import Orders, join_ranks

groups, new_group = [], distributed.new_group
atexit.register(lambda: print("left:", [group() for group in groups], flush=True))
distributed.new_group = lambda **options: groups.append(weakref.ref(group := new_group(**options))) or group
orders = Orders(join_ranks())
groups.append(weakref.ref(distributed.group.WORLD))
import torch.distributed.nn
assert orders.pass_on(orders.ranks.rank + 5) == 5
"""


def test_no_group_outlives_the_program(tmp_path):
    """Its threads would abort the process now and then."""
    (tmp_path / "program.py").write_text(PROGRAM)
    launch, environment = launcher(2)
    printed = subprocess.check_output([*launch[:-2], tmp_path / "program.py"], text=True, timeout=600, env=environment)
    assert printed.count("[None, None]") == 2
