"""DDP, FSDP2 and DTensor, in two gloo processes."""

from concurrent.futures import ThreadPoolExecutor

import ranks
from helpers import CHECKOUT_PATH, run_python


def test_two_ranks(tmp_path):
    def run(rank):
        options = {"PYTHONPATH": CHECKOUT_PATH, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": 1}
        arguments = (
            "-W",
            "error::RuntimeWarning",
            "-W",
            "ignore:Guards may run slower",
            ranks.__file__,
            tmp_path / "store",
            rank,
        )
        return run_python(*arguments, **options, CUDA_VISIBLE_DEVICES="").stdout

    for output in ThreadPoolExecutor(2).map(run, range(2)):
        assert output.split()[-len(ranks.CHECKS) :] == [check.__name__ for check in ranks.CHECKS]
