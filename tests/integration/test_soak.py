"""A short soak, in a process of its own so that its memory is its own."""

from helpers import run_script


def test_eight_threads_get_right_answers_in_flat_memory(tmp_path):
    run_script(
        tmp_path,
        """
        import torch
        from soak import SLACK_BYTES, soak

        host, gpu = soak(200_000, [torch.float32], check_one_in=100)
        assert host < SLACK_BYTES and gpu == 0, (host, gpu)
        """,
    )
