"""A trace reads operands from the frame's stack, so it must know this Python's bytecode exactly."""

import argparse
import asyncio.base_events
import asyncio.streams
import contextlib
import dataclasses
import dis
import inspect
import re

import pytest
import torch

from torch_triton_ffi.trace.state_watch import HANDLERS
from torch_triton_ffi.user_code.bytecode import nested_code
from torch_triton_ffi.user_code.stack import stack_depths

MODULES = (
    argparse,
    asyncio.base_events,
    asyncio.streams,
    contextlib,
    dataclasses,
    torch.functional,
)
# These instructions move values, build new ones or steer control. Any that calls a method, as
# BEFORE_WITH does, starts a frame that is watched in its turn.
READ_NO_STATE = re.compile(
    r"(LOAD|STORE|DELETE)_(FAST|NAME).*|LOAD_(CONST|CLOSURE|SMALL_INT|LOCALS|SPECIAL|BUILD_CLASS)"
    r"|LOAD_(ASSERTION_ERROR|COMMON_CONSTANT)|(BUILD|ROT|DUP|SETUP|END|RESUME|INSTRUMENTED).*"
    r"|(POP|PUSH)_[A-Z_]+|JUMP.*|(GET_A|BEFORE_|CHECK_|CALL_INTRINSIC|MAKE_|UNARY_).*"
    r"|CACHE|NOP|NOT_TAKEN|RESERVED|EXTENDED_ARG|COPY|SWAP|COPY_FREE_VARS|KW_NAMES|CALL|IS_OP"
    r"|FOR_ITER|SEND|YIELD_FROM|GEN_START|RETURN_(CONST|GENERATOR)|RERAISE|RAISE_VARARGS"
    r"|LIST_APPEND|SET_ADD|MAP_ADD|LIST_TO_TUPLE|SET_FUNCTION_ATTRIBUTE|IMPORT_(NAME|STAR)"
    r"|PRINT_EXPR|WITH_EXCEPT_START|ASYNC_GEN_WRAP|PREP_RERAISE_STAR|CLEANUP_THROW"
    r"|INTERPRETER_EXIT|EXIT_INIT_CHECK|ENTER_EXECUTOR"
    # MATCH_MAPPING has read the subject of these two.
    r"|MATCH_KEYS|COPY_DICT_WITHOUT_KEYS"
)


@pytest.mark.parametrize("module", MODULES, ids=lambda module: module.__name__)
def test_the_deepest_stack_is_the_compilers(module):
    for code in nested_code(compile(inspect.getsource(module), module.__file__, "exec")):
        deepest = max(stack_depths(code).values())
        # The compiler also counts handlers that it has since removed, and may add one slot.
        has_handlers = (
            getattr(code, "co_exceptiontable", b"") or "SETUP" in dis.Bytecode(code).dis()
        )
        assert deepest <= max(code.co_stacksize, 1), code
        assert has_handlers or deepest >= code.co_stacksize - 1, code


def test_bytecode_that_does_not_balance_is_refused():
    def function(a):
        return a + a

    with pytest.raises(ValueError, match="does not balance its stack"):
        stack_depths(function.__code__.replace(co_stacksize=1))


def test_every_instruction_is_handled_or_reads_no_state():
    real = {name for name, number in dis.opmap.items() if number < 256}
    assert {name for name in real - set(HANDLERS) if not READ_NO_STATE.fullmatch(name)} == set()
